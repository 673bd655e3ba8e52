/* Two threads or processes that take turns at secret memory, with and without a common lock. */
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "probe.h"

static struct {
    _Alignas(64) volatile unsigned char bytes[8];
    _Alignas(64) volatile int turn;
    _Alignas(64) volatile int spin_lock;
    _Alignas(64) pthread_mutex_t mutexes[2];
} *shared;

static void (*step)(int side);

static __attribute__((noinline)) void store(int at)
{
    __asm__ volatile("racing_store: mov %1, %0" : "=m"(shared->bytes[at]) : "q"(key[at]));
}

static void neighbours(int side)
{
    store(side);
}

static void reader(int side)
{
    if (side == 0)
        store(0);
    else
        __asm__ volatile("racing_load: cmpb $0, %0" : : "m"(shared->bytes[0]) : "cc");
}

static void own_granules(int side)
{
    store(4 * side);
}

static void locked_by(int mutex, int side)
{
    pthread_mutex_lock(&shared->mutexes[mutex]);
    store(side);
    pthread_mutex_unlock(&shared->mutexes[mutex]);
}

static void one_mutex(int side)
{
    locked_by(0, side);
}

static void two_mutexes(int side)
{
    locked_by(side, side);
}

static void spin_lock(int side)
{
    while (__atomic_exchange_n(&shared->spin_lock, 1, __ATOMIC_ACQUIRE))
        ;
    store(side);
    shared->spin_lock = 0;
}

static void public_data(int side)
{
    shared->bytes[side]++;
}

/* The turns only make the run repeatable. Plain instructions order nothing, as far as the analysis can tell. */
static void *take_turns(void *argument)
{
    int side = (intptr_t)argument;
    for (int round = 0; round < 8; round++) {
        while (shared->turn != side)
            sched_yield();
        step(side);
        shared->turn = !side;
    }
    return NULL;
}

#define STEP(function) \
    if (strcmp(argv[1], #function) == 0) \
        step = function

int main(int argc, char **argv)
{
    STEP(neighbours);
    STEP(reader);
    STEP(own_granules);
    STEP(one_mutex);
    STEP(two_mutexes);
    STEP(spin_lock);
    STEP(public_data);
    read_key();
    int forks = argc > 2;
    shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, (forks ? MAP_SHARED : MAP_PRIVATE) | MAP_ANONYMOUS, -1, 0);
    if (forks) {
        int is_child = fork() == 0;
        take_turns((void *)(intptr_t)is_child);
        CHECK(is_child || wait(NULL) > 0);
    } else {
        pthread_t other;
        CHECK(pthread_create(&other, NULL, take_turns, (void *)1) == 0);
        take_turns(0);
        CHECK(pthread_join(other, NULL) == 0);
    }
    return 0;
}
