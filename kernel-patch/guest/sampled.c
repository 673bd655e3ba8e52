/*
 * Holds a secret in registers, round after round, and shows the host memory while they are saved.
 *
 * The host looks while a second thread runs, so the holder is then in the kernel with its frame
 * complete. The kinds of entry come in the order that tests/guests/sampled.rs expects.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>

#include "check.h"

/* The host reads `shown` and writes `seen`, at the physical address that main prints. */
volatile struct { uint64_t shown, seen; } mailbox __attribute__((aligned(16)));
volatile uint64_t round_number;
/* Set by the holder once the secret is loaded, and cleared once the host has looked. */
volatile char holding;
int urandom;

void hold_in_system_call(void), hold_in_interrupt(void);
void hold_in_context_switch(void), hold_in_kernel_fpu(void);
void show(void);

static volatile int finished;

static void *watch(void *preempt)
{
    run_in_turn(preempt ? 2 : 1);
    while (!finished) {
        if (holding) {
            show();
            holding = 0;
        }
        if (preempt)
            usleep(200);
        else
            sched_yield();
    }
    return NULL;
}

static void play(void (*hold)(void), int preempt)
{
    pthread_t watcher;
    finished = 0;
    CHECK(pthread_create(&watcher, NULL, watch, preempt ? &watcher : NULL) == 0);
    sched_yield();
    for (long left = setting("ROUNDS"); left > 0; left--) {
        round_number++;
        hold();
    }
    finished = 1;
    CHECK(pthread_join(watcher, NULL) == 0);
}

static uint64_t physical(uintptr_t address)
{
    uint64_t entry;
    CHECK(pread(open("/proc/self/pagemap", O_RDONLY), &entry, 8, address / 4096 * 8) == 8);
    CHECK(entry >> 63);
    return (entry << 9 >> 9) * 4096 + address % 4096;
}

int main(void)
{
    CHECK((urandom = open("/dev/urandom", O_WRONLY)) >= 0);
    mailbox.shown = 0;
    dprintf(1, "mailbox at %lu\n", physical((uintptr_t)&mailbox));
    run_in_turn(1);
    play(hold_in_system_call, 0);
    play(hold_in_interrupt, 1);
    play(hold_in_context_switch, 0);
    play(hold_in_kernel_fpu, 0);
    return 0;
}
