// build: cc -O2 -pthread -fexceptions
// build: musl-gcc -O2 -pthread
// racy
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

enum { THREADS = 4, WORDS = 512, ROUNDS = 50 };

static struct {
    atomic_long counters[WORDS];
    pthread_mutex_t lock;
} shared;
static long guarded;
static __thread long own = 5;

static void *work(void *argument)
{
    for (int index = 0; index < WORDS; index++) {
        shared.counters[index] += 1;
        pthread_mutex_lock(&shared.lock);
        guarded += (long)argument;
        pthread_mutex_unlock(&shared.lock);
        own++;
    }
    pthread_exit((void *)own);
}

static void *wait_forever(void *argument)
{
    pthread_cleanup_push((void (*)(void *))(void (*)(void))puts, "cleaned up");
    for (;;)
        pause();
    pthread_cleanup_pop(0);
}

int main(void)
{
    long total = 0;
    for (int round = 0; round < ROUNDS; round++) {
        /* Zeros that were read are masked, so the threads race to unmask the counters. */
        int zeros = open("/dev/zero", O_RDONLY);
        total += read(zeros, shared.counters, sizeof shared.counters);
        close(zeros);
        pthread_t threads[THREADS];
        for (long index = 0; index < THREADS; index++)
            pthread_create(&threads[index], NULL, work, (void *)index);
        for (int index = 0; index < THREADS; index++) {
            void *result;
            pthread_join(threads[index], &result);
            total += (long)result;
        }
        for (int index = 0; index < WORDS; index++)
            total += shared.counters[index];
    }
    printf("%ld %ld %ld\n", total, guarded, own);

    pthread_t waiter;
    void *result;
    pthread_create(&waiter, NULL, wait_forever, NULL);
    usleep(20000);
    pthread_cancel(waiter);
    pthread_join(waiter, &result);
    printf("cancelled %d\n", result == PTHREAD_CANCELED);
}
