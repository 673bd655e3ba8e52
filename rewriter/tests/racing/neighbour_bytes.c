// Two threads, each with its own byte of one granule.
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static volatile struct { unsigned char mine, theirs; } __attribute__((aligned(4))) s; /* two memory locations in C11 */
static unsigned char key[64];
static long rounds, wrong;

static void *other(void *unused) {
    for (long i = 0; i < rounds; i++) s.theirs = i, wrong += s.theirs != (unsigned char)i;
    return unused;
}

int main(int argc, char **argv) {
    pthread_t t;
    if (read(open(argv[1], O_RDONLY), key, 64) != 64) return 2;
    rounds = atol(argv[2]);
    pthread_create(&t, 0, other, 0);
    for (long i = 0; i < rounds; i++) s.mine = key[i % 64];
    pthread_join(t, 0);
    printf("wrong %ld\n", wrong);
}
