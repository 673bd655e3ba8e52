// A release store of a random index, which another thread loads.
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

static const char *backends[] = {"a", "b", "c", "d"};
static atomic_uint current; /* always 0..3 */
static atomic_int done;
static long wrong;

static void *reader(void *unused) {
    while (!atomic_load(&done)) wrong += atomic_load_explicit(&current, memory_order_acquire) > 3;
    return unused;
}

int main(int argc, char **argv) {
    pthread_t t;
    unsigned long seed;
    if (getrandom(&seed, 8, 0) != 8) return 2;
    pthread_create(&t, 0, reader, 0);
    for (long i = atol(argv[1]); i > 0; i--) {
        seed = seed * 6364136223846793005 + 1;
        atomic_store_explicit(&current, seed >> 62, memory_order_release); /* pick a backend at random */
    }
    atomic_store(&done, 1), pthread_join(t, 0);
    printf("indices outside backends[%zu]: %ld\n", sizeof backends / 8, wrong);
}
