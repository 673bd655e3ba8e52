/*
 * The program that the host steps through the kernel. It arranges that each action in stepped.S
 * enters the kernel as intended, and that none ends in a signal frame, which is not protected.
 */
#include <fcntl.h>
#include <linux/hw_breakpoint.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>

#include "check.h"

#define USER_DATA_SEGMENT 0x2b
#define STACK_SEGMENT_OFFSET offsetof(struct user, regs.ss)

char absent_page[4096] __attribute__((aligned(4096)));
long watched_word;
/* What an action has left for tidy to undo. Most leave nothing, and their rounds stay short. */
char page_touched, forked;
int urandom;

_Noreturn void park(void);

static pid_t holder;

void tidy(void)
{
    if (page_touched)
        CHECK(madvise(absent_page, sizeof absent_page, MADV_DONTNEED) == 0);
    if (forked && getpid() != holder)
        _exit(0);
    if (forked)
        CHECK(wait(NULL) > 0);
    page_touched = forked = 0;
}

static void *yield_forever(void *unused)
{
    for (;;)
        sched_yield();
    return unused;
}

/* A counting watchpoint raises #DB and sends no signal. */
static void watch_word(void)
{
    struct perf_event_attr watchpoint = {
        .type = PERF_TYPE_BREAKPOINT,
        .size = sizeof watchpoint,
        .bp_type = HW_BREAKPOINT_W,
        .bp_addr = (unsigned long)&watched_word,
        .bp_len = HW_BREAKPOINT_LEN_8,
        .exclude_kernel = 1,
    };
    CHECK(syscall(SYS_perf_event_open, &watchpoint, 0, -1, -1, 0) >= 0);
}

static _Noreturn void hold(void)
{
    pthread_t peer;
    holder = getpid();
    CHECK(ptrace(PTRACE_TRACEME, 0, 0, 0) == 0);
    CHECK((urandom = open("/dev/urandom", O_WRONLY)) >= 0);
    watch_word();
    dprintf(1, "holder ready\n");
    run_in_turn(1);
    CHECK(pthread_create(&peer, NULL, yield_forever, NULL) == 0);
    sched_yield();
    park();
}

/* The tracer swallows signals, and mends the stack segment after an iret that the host spoiled. */
int main(void)
{
    pid_t child = fork();
    int status;
    CHECK(child >= 0);
    if (child == 0)
        hold();
    run_in_turn(2);
    for (;;) {
        CHECK(waitpid(child, &status, 0) == child && WIFSTOPPED(status));
        if (WSTOPSIG(status) == SIGSEGV)
            CHECK(ptrace(PTRACE_POKEUSER, child, STACK_SEGMENT_OFFSET, USER_DATA_SEGMENT) == 0);
        CHECK(ptrace(PTRACE_CONT, child, 0, 0) == 0);
    }
}
