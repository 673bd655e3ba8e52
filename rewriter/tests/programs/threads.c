// build: cc -O2 -pthread -fexceptions
// build: musl-gcc -O2 -pthread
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

static void *read_own_byte(void *byte)
{
    long wrong = 0;
    int file = open("/usr/include/stdio.h", O_RDONLY);
    char expected[256];
    wrong += read(file, expected, sizeof expected) != sizeof expected;
    for (int round = 0; round < 100000; round++)
        wrong += pread(file, byte, 1, round % 256) != 1 || *(volatile char *)byte != expected[round % 256];
    return (void *)wrong;
}

int main(void)
{
    static _Alignas(8) char neighbours[2];
    pthread_t reader;
    void *wrong;
    pthread_create(&reader, NULL, read_own_byte, neighbours);
    printf("wrong bytes %ld", (long)read_own_byte(neighbours + 1));
    pthread_join(reader, &wrong);
    printf(" %ld\n", (long)wrong);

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
