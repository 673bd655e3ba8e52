/*
 * Counts the instructions of each way into the kernel. Under `-icount shift=0` the time stamp
 * counter advances by one for each. Medians leave out the runs that a timer tick fell into.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <x86intrin.h>

#include "check.h"

enum { RUNS = 501, TICKS = 31 };

static int urandom;
static volatile char *page;
static volatile int finished;

static int ascending(const void *a, const void *b)
{
    return (*(long *)a > *(long *)b) - (*(long *)a < *(long *)b);
}

static long median(long (*measure)(void), int runs)
{
    long counts[runs];
    for (int i = 0; i < runs; i++)
        counts[i] = measure();
    qsort(counts, runs, sizeof *counts, ascending);
    return counts[runs / 2];
}

static long count_call(long number, long first, const void *second, long third)
{
    uint64_t start = __rdtsc();
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third)
                     : "rcx", "r11", "memory");
    long count = __rdtsc() - start;
    CHECK(number >= 0);
    return count;
}

static long system_call(void)
{
    return count_call(SYS_getppid, 0, NULL, 0);
}

static long yield(void)
{
    return count_call(SYS_sched_yield, 0, NULL, 0);
}

static long kernel_fpu(void)
{
    static char entropy[128];
    return count_call(SYS_write, urandom, entropy, sizeof entropy);
}

static long page_fault(void)
{
    CHECK(madvise((void *)page, 4096, MADV_DONTNEED) == 0);
    uint64_t start = __rdtsc();
    (void)*page;
    return __rdtsc() - start;
}

/* A tick shows as a gap between two readings that is longer than this loop. */
static long timer_interrupt(void)
{
    for (uint64_t last = __rdtsc(), now;; last = now) {
        /* Reading the counter is slow under emulation. */
        for (int i = 0; i < 20; i++)
            __asm__ volatile("");
        if ((now = __rdtsc()) - last > 200)
            return now - last;
    }
}

static void *yield_back(void *unused)
{
    while (!finished)
        sched_yield();
    return unused;
}

int main(void)
{
    pthread_t peer;
    CHECK((urandom = open("/dev/urandom", O_WRONLY)) >= 0);
    CHECK((page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) != MAP_FAILED);
    run_in_turn(1);
    printf("cost: System call (`getppid`): %ld\n", median(system_call, RUNS));
    printf("cost: Page fault (zero page): %ld\n", median(page_fault, RUNS));
    printf("cost: Timer interrupt: %ld\n", median(timer_interrupt, TICKS));
    printf("cost: System call with `kernel_fpu_begin`: %ld\n", median(kernel_fpu, RUNS));
    CHECK(pthread_create(&peer, NULL, yield_back, NULL) == 0);
    /* Each yield switches there and back. */
    printf("cost: Context switch, with its `sched_yield`: %ld\n", median(yield, RUNS) / 2);
    finished = 1;
    CHECK(pthread_join(peer, NULL) == 0);
    return 0;
}
