// A sequence lock over secrets, and neighbouring bytes under one mutex.
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static unsigned long key[8];
static atomic_ulong sequence, a, b;
static atomic_int done;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static volatile unsigned char guarded[2];
static long wrong;
static void *reader(void *unused) {
    for (unsigned char n = 0; !done; n++) {
        unsigned long before = sequence, x = a, y = b;
        wrong += !(before & 1) & (before == sequence) & (x != y);
        pthread_mutex_lock(&mutex), guarded[1] = n, wrong += guarded[1] != n, pthread_mutex_unlock(&mutex);
    }
    return unused;
}
int main(int argc, char **argv) {
    pthread_t t;
    if (read(open(argv[1], O_RDONLY), key, 64) != 64) return 2;
    pthread_create(&t, 0, reader, 0);
    for (long i = 0, n = atol(argv[2]); i < n; i++) {
        atomic_store_explicit(&sequence, 2 * i + 1, memory_order_release);
        atomic_store_explicit(&a, key[i % 8], memory_order_release), atomic_store_explicit(&b, key[i % 8], memory_order_release);
        atomic_store_explicit(&sequence, 2 * i + 2, memory_order_release);
        pthread_mutex_lock(&mutex), guarded[0] = key[i % 8], pthread_mutex_unlock(&mutex);
    }
    done = 1, pthread_join(t, 0);
    return argc > 3 && printf("wrong %ld\n", wrong) < 0;
}
