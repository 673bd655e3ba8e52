// build: every kind
// What a handler finds in its context, what it can change there, and the mask that it runs under.
#include "show.h"
#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <time.h>
#include <ucontext.h>

__asm__(".text\n"
        "fetch: mov %rsi, %rax\n"
        "fetch_load: mov (%rdi), %rax; ret\n"
        "fetch_failed: neg %rax; ret\n"
        "put: mov %rsi, (%rdi); ret\n"
        "divide: mov %rdi, %rax; cqo\n"
        "divide_proper: idiv %rsi; ret\n"
        "undefined: ud2; ret\n"
        "trapping: int3\n"
        "trapped: int3; ret\n"
        "spin: jmp spin\n"
        "spun: mov $8, %eax; ret\n");
long fetch(long *, long), divide(long, long), undefined(void), trapping(void), spin(void);
void put(long *, long);
extern const char fetch_load[], fetch_failed[], divide_proper[], trapped[], spun[];

static long *volatile mend_with;

static void on_fault(int signal, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const char *at = (char *)registers[REG_RIP];
    if (signal == SIGSEGV) {
        SAY("at %d %d, address %lx, code %d\n", at == fetch_load, at == (char *)put, (long)info->si_addr, info->si_code);
        if (mend_with)
            registers[REG_RDI] = (greg_t)mend_with;
        else
            registers[REG_RIP] = (greg_t)fetch_failed;
    } else if (signal == SIGFPE) {
        SAY("at %d %d, dividing %d\n", at == divide_proper, info->si_addr == at, (int)registers[REG_RAX]);
        registers[REG_RSI] = 7;
    } else if (signal == SIGILL) {
        SAY("at %d %d, opcode %x\n", at == (char *)undefined, info->si_addr == at, at[1]);
        registers[REG_RIP] += 2, registers[REG_RAX] = 55;
    } else if (signal == SIGTRAP) {
        SAY("trapped before %td\n", at - trapped);
        registers[REG_RAX] = 66;
    } else if (at == (char *)spin) {
        registers[REG_RIP] = (greg_t)spun;
    }
}

static void show_masks(int signal, siginfo_t *info, void *context)
{
    sigset_t now, *after = &((ucontext_t *)context)->uc_sigmask;
    sigprocmask(SIG_BLOCK, NULL, &now);
    SAY("%d under %d%d, then %d%d\n", signal, sigismember(&now, SIGHUP), sigismember(&now, SIGINT),
        sigismember(after, SIGHUP), sigismember(after, SIGINT));
}

static void wait_masks(void)
{
    sigset_t usual, waiting;
    sigemptyset(&usual), sigaddset(&usual, SIGUSR1), sigaddset(&usual, SIGUSR2), sigaddset(&usual, SIGHUP);
    sigemptyset(&waiting), sigaddset(&waiting, SIGINT);
    sigprocmask(SIG_SETMASK, &usual, NULL);
    struct sigaction action = {.sa_sigaction = show_masks, .sa_flags = SA_SIGINFO};
    sigaction(SIGUSR1, &action, NULL), sigaction(SIGUSR2, &action, NULL);
    raise(SIGUSR1), raise(SIGUSR2), SHOW(sigsuspend(&waiting));
    raise(SIGUSR1), SHOW(ppoll(NULL, 0, NULL, &waiting));
    raise(SIGUSR1), SHOW(pselect(0, NULL, NULL, NULL, NULL, &waiting));
    raise(SIGUSR1), SHOW(epoll_pwait(epoll_create1(0), &(struct epoll_event){0}, 1, -1, &waiting));
    raise(SIGUSR1), SHOW(sigprocmask(SIG_UNBLOCK, &usual, NULL));
}

static void guard_page(void) { signal(SIGSEGV, SIG_DFL), put(anonymous(PAGE, PROT_NONE, MAP_PRIVATE), 1); }

int main(void)
{
    static long word = 42;
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    for (int *signal = (int[]){SIGSEGV, SIGFPE, SIGILL, SIGTRAP, SIGALRM, 0}; *signal; signal++)
        sigaction(*signal, &action, NULL);
    SHOW(fetch((long *)16, 3));
    mend_with = &word;
    SHOW(fetch((long *)24, 3));
    put((long *)32, 43);
    SHOW(word);
    SHOW(divide(91, 0));
    SHOW(undefined());
    SHOW(trapping());

    /* Signals keep coming while the clock is read, and the last one ends an endless loop. */
    timer_t timer;
    struct timespec now;
    MUST(timer_create(CLOCK_MONOTONIC, NULL, &timer));
    MUST(timer_settime(timer, 0, &(struct itimerspec){{0, 2000000}, {0, 2000000}}, NULL));
    for (int turn = 0; turn < 100000; turn++)
        MUST(clock_gettime(CLOCK_MONOTONIC, &now));
    long result = spin();
    timer_delete(timer);
    SHOW(result);
    wait_masks();
    APART(guard_page);
}
