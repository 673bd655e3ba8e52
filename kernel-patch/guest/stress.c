/*
 * Threads on two processors check all their registers across system calls, preemption, faults,
 * signals and fork, while the host injects NMIs. The run ends once enough of each has happened.
 */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "registers.h"

enum { WORKERS = 4, FORK_PERIOD = 200 };

static atomic_long checks, signals, forks;
static atomic_int finished;
static int urandom;

static long call(struct registers before, long number)
{
    before.general[RAX] = number;
    struct registers found = before;
    across_system_call(&found);
    CHECK_SAME(found, after_call(before, &found, found.general[RAX]));
    checks++;
    return found.general[RAX];
}

static void check_across(void (*action)(struct registers *), struct registers before)
{
    struct registers found = before;
    action(&found);
    CHECK_SAME(found, before);
    checks++;
}

/* Replaces every register, so that the interrupted code gets its own back only from the kernel. */
static void on_signal(int signal)
{
    call(pattern(signal), SYS_sched_yield);
    signals += signal == SIGUSR1;
}

static void use_kernel_fpu(struct registers registers)
{
    static char entropy[256];
    registers.general[RDI] = urandom;
    registers.general[RSI] = (uintptr_t)entropy;
    registers.general[RDX] = sizeof entropy;
    CHECK(call(registers, SYS_write) == sizeof entropy);
}

static void check_fork(struct registers registers)
{
    int status;
    long child = call(registers, SYS_fork);
    if (child == 0) {
        check_across(across_spin, registers);
        _exit(0);
    }
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
    forks++;
}

static void *work(void *worker)
{
    for (uint64_t round = 0; !finished; round++) {
        struct registers registers = pattern(round * WORKERS + (uintptr_t)worker);
        /* Zero is a state of its own to xsave. */
        if (round % 7 == 0)
            memset(registers.vector, 0, sizeof registers.vector);
        CHECK(call(registers, SYS_getppid) == 1);
        CHECK(call(registers, SYS_sched_yield) == 0);
        check_across(across_spin, registers);
        check_across(across_breakpoint, registers);
        use_kernel_fpu(registers);
        if (round % FORK_PERIOD == 0)
            check_fork(registers);
    }
    return NULL;
}

/* The fewest NMIs that either processor has taken. */
static long nmis(void)
{
    long counts[2] = {0};
    char line[256];
    FILE *file = fopen("/proc/interrupts", "r");
    CHECK(file);
    while (fgets(line, sizeof line, file))
        sscanf(line, " NMI: %ld %ld", &counts[0], &counts[1]);
    fclose(file);
    return counts[0] < counts[1] ? counts[0] : counts[1];
}

int main(void)
{
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    pthread_t workers[WORKERS];
    CHECK(sigaction(SIGUSR1, &action, NULL) == 0 && sigaction(SIGTRAP, &action, NULL) == 0);
    CHECK((urandom = open("/dev/urandom", O_WRONLY)) >= 0);
    for (uintptr_t i = 0; i < WORKERS; i++)
        CHECK(pthread_create(&workers[i], NULL, work, (void *)i) == 0);
    dprintf(1, "stress ready\n");
    while (checks < setting("CHECKS") || signals < setting("SIGNALS") || nmis() < setting("NMIS")) {
        for (int i = 0; i < WORKERS; i++)
            CHECK(pthread_kill(workers[i], SIGUSR1) == 0);
        usleep(2000);
    }
    finished = 1;
    for (int i = 0; i < WORKERS; i++)
        CHECK(pthread_join(workers[i], NULL) == 0);
    dprintf(1, "intact: %ld checks, %ld signals, %ld forks, %ld NMIs on each processor\n", checks,
            signals, forks, nmis());
    return 0;
}
