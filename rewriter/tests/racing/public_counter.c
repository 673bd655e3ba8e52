// A public atomic counter, stored on a branch that a profile may not have seen.
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static unsigned char key[64];
static _Alignas(64) atomic_long progress; /* public, aligned, alone in its cache line */
static _Alignas(64) atomic_int done;
static _Alignas(64) volatile unsigned long digest;
static long rounds, wrong;

__attribute__((noipa)) static void step(long i, int verbose) {
    digest = digest * 31 + key[i % 64];
    if (verbose) atomic_store_explicit(&progress, i, memory_order_release);
}

static void *monitor(void *unused) {
    while (!atomic_load(&done)) wrong += (unsigned long)atomic_load(&progress) >= (unsigned long)rounds;
    return unused;
}

int main(int argc, char **argv) {
    pthread_t t;
    if (read(open(argv[1], O_RDONLY), key, 64) != 64) return 2;
    rounds = atol(argv[2]);
    pthread_create(&t, 0, monitor, 0);
    for (long i = 0; i < rounds; i++) step(i, argc > 3);
    atomic_store(&done, 1), pthread_join(t, 0);
    printf("values never stored: %ld\n", wrong);
}
