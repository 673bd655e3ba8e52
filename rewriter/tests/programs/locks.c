// build: cc -O2 -pthread
// build: musl-gcc -O2 -pthread
// Every kind of lock, each set up in masked memory, and those that the kernel releases for a dead owner.
#define _GNU_SOURCE
#include "../../../include/cfx.h"
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 4, ROUNDS = 3000, FRESH_LOCKS = 1500 };

static struct {
    pthread_mutex_t plain, inheriting, robust;
    pthread_cond_t turn_changed;
    pthread_rwlock_t readers;
    pthread_spinlock_t spin;
    pthread_barrier_t barrier;
    pthread_once_t once;
    sem_t semaphore;
    long turn, under_inheriting, under_readers, under_spin, under_semaphore, initialized;
} all;
static pthread_mutex_t fresh[FRESH_LOCKS + 1];
static _Atomic long reached[2];
static pthread_t main_thread;

static void mask(void *object, size_t size)
{
    cfx_classify(object, size);
}

static void initialize(void)
{
    usleep(2000);
    all.initialized++;
}

static void *contend(void *argument)
{
    pthread_once(&all.once, initialize);
    for (int round = 0; round < ROUNDS; round++) {
        pthread_mutex_lock(&all.plain);
        while (all.turn % THREADS != (long)argument)
            pthread_cond_wait(&all.turn_changed, &all.plain);
        all.turn++;
        pthread_cond_broadcast(&all.turn_changed);
        pthread_mutex_unlock(&all.plain);

        if (round % 16 == 0)
            pthread_barrier_wait(&all.barrier);
        pthread_mutex_lock(&all.inheriting);
        if (all.under_inheriting++ % 64 == 0)
            usleep(10);
        pthread_mutex_unlock(&all.inheriting);
        (round % 4 ? pthread_rwlock_rdlock : pthread_rwlock_wrlock)(&all.readers);
        if (round % 4 == 0)
            all.under_readers++;
        pthread_rwlock_unlock(&all.readers);
        pthread_spin_lock(&all.spin);
        all.under_spin++;
        pthread_spin_unlock(&all.spin);
        sem_wait(&all.semaphore);
        all.under_semaphore++;
        sem_post(&all.semaphore);
        free(malloc(16 + round));
    }
    return NULL;
}

/* Each lock is contended for the first time, while its owner is letting go of it. */
static void *contend_for_each(void *self)
{
    long errors = 0;
    for (long index = 0; index < FRESH_LOCKS; index++) {
        reached[(long)self] = index;
        for (int spins = 0; reached[!self] < index; spins++)
            if (spins > 10000)
                usleep(20);
        for (int turn = 0; turn < 3; turn++) {
            errors += pthread_mutex_lock(&fresh[index]) != 0;
            for (volatile int delay = 0; delay < index % 200; delay++)
                ;
            errors += pthread_mutex_unlock(&fresh[index]) != 0;
        }
    }
    return (void *)errors;
}

static void *time_out(void *mutex)
{
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    return (void *)(long)pthread_mutex_timedlock(mutex, &deadline);
}

static void *die_holding(void *mutex)
{
    pthread_mutex_lock(mutex);
    pthread_barrier_wait(&all.barrier);
    usleep(10000);
    return NULL;
}

static void *outlive_main(void *unused)
{
    printf("joined the main thread %d\n", pthread_join(main_thread, NULL));
    exit(0);
}

static void kill_an_owner(pthread_mutexattr_t *robust)
{
    pthread_mutex_t *mutex = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_mutexattr_setpshared(robust, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(mutex, robust);
    if (fork() == 0) {
        pthread_mutex_lock(mutex);
        kill(getpid(), SIGKILL);
    }
    wait(NULL);
    printf("killed owner %d\n", pthread_mutex_trylock(mutex) == EOWNERDEAD);
}

int main(void)
{
    pthread_mutexattr_t inheriting, robust;
    pthread_mutexattr_init(&inheriting);
    pthread_mutexattr_setprotocol(&inheriting, PTHREAD_PRIO_INHERIT);
    pthread_mutex_init(&all.inheriting, &inheriting);
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&all.robust, &robust);
    pthread_spin_init(&all.spin, 0);
    pthread_barrier_init(&all.barrier, NULL, THREADS);
    sem_init(&all.semaphore, 0, 1);
    mask(&all, sizeof all);
    for (int index = 0; index <= FRESH_LOCKS; index++) {
        pthread_mutex_init(&fresh[index], &inheriting);
        mask(&fresh[index], sizeof fresh[index]);
    }

    pthread_t threads[THREADS];
    for (long index = 0; index < THREADS; index++)
        pthread_create(&threads[index], NULL, contend, (void *)index);
    for (int index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);
    printf("%ld %ld %ld %ld %ld %ld\n", all.turn, all.under_inheriting, all.under_readers, all.under_spin,
           all.under_semaphore, all.initialized);

    void *errors;
    pthread_create(&threads[0], NULL, contend_for_each, (void *)1);
    printf("errors %ld", (long)contend_for_each(NULL));
    pthread_join(threads[0], &errors);
    printf(" %ld\n", (long)errors);
    pthread_mutex_lock(&fresh[FRESH_LOCKS]);
    pthread_create(&threads[0], NULL, time_out, &fresh[FRESH_LOCKS]);
    pthread_join(threads[0], &errors);
    printf("timed out %d\n", (long)errors == ETIMEDOUT);

    pthread_barrier_destroy(&all.barrier);
    pthread_barrier_init(&all.barrier, NULL, 2);
    pthread_create(&threads[0], NULL, die_holding, &all.robust);
    pthread_barrier_wait(&all.barrier);
    printf("dead owner %d\n", pthread_mutex_lock(&all.robust) == EOWNERDEAD);
    kill_an_owner(&robust);

    main_thread = pthread_self();
    pthread_create(&threads[1], NULL, outlive_main, NULL);
    usleep(10000);
    pthread_exit(NULL);
}
