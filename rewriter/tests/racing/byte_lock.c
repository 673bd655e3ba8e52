// A lock of one byte beside the secret that it guards.
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static struct { atomic_flag lock; unsigned char state[15]; long uses; } s = {ATOMIC_FLAG_INIT};
static unsigned char key[64];
static long rounds;

static void *work(void *unused) {
    for (long i = 0; i < rounds; i++) {
        while (atomic_flag_test_and_set(&s.lock)) {}
        s.state[0] += key[i % 64]; /* every access to state and uses is under the lock */
        s.uses++;
        atomic_flag_clear(&s.lock);
    }
    return unused;
}

int main(int argc, char **argv) {
    pthread_t t;
    if (read(open(argv[1], O_RDONLY), key, 64) != 64) return 2;
    rounds = atol(argv[2]);
    pthread_create(&t, 0, work, 0), work(0), pthread_join(t, 0);
    printf("uses %ld\n", s.uses);
    __asm__("" ::"r"(&s) : "memory");
}
