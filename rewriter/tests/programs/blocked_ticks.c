// build: cc -O2 -pthread
// Two threads block every signal by a raw call, and then pass a secret back and forth without making another.
#include "../../../include/cfx.h"
#include "show.h"
#include <pthread.h>
#include <stdatomic.h>

static atomic_long ball;

static void *play(void *argument)
{
    unsigned long all = -1;
    MUST(syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, NULL, sizeof all));
    for (long stroke = (long)argument; stroke < 4; stroke += 2) {
        while (ball != stroke) {}
        ball++;
    }
    return NULL;
}

int main(void)
{
    pthread_t other;
    cfx_classify(&ball, sizeof ball);
    pthread_create(&other, NULL, play, (void *)1);
    play(0), pthread_join(other, NULL);
    SHOW(ball);
}
