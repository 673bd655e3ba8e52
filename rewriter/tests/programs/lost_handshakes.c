// build: cc -O2
// Workers store secrets to shared memory now and then, so each often has the others stopped. They are killed, or
// stopped and then killed, at any moment, and the rest go on.
#include "../../../include/cfx.h"
#include "show.h"
#include <stdatomic.h>

enum { VICTIMS = 40, ROUNDS = 60 };

static struct {
    atomic_long own;
    _Alignas(64) volatile unsigned char victims[64];
} *shared;
static unsigned char key[2] = {1, 1};

static void work(int rounds)
{
    static volatile unsigned long state;
    for (int round = 0; round < rounds; round++)
        state += key[round % 2];
}

int main(void)
{
    shared = anonymous(PAGE, READ_WRITE, MAP_SHARED);
    cfx_classify(key, sizeof key);
    for (int victim = 0; victim < VICTIMS; victim++) {
        pid_t child = MUST(fork());
        for (unsigned round = 0; child == 0; round++)
            shared->victims[round % 64] = key[0], work(1000 << victim % 10);
        for (int round = 0; round < ROUNDS; round++) {
            if (round == ROUNDS / 2)
                MUST(kill(child, victim % 2 ? SIGKILL : SIGSTOP));
            work(300000), shared->own += key[1];
        }
        kill(child, SIGKILL), MUST(waitpid(child, NULL, 0));
    }
    SHOW(shared->own);
}
