/* Reaches one secret branch and one repeating store under many call stacks. */
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/wait.h>
#include <ucontext.h>

#include "probe.h"

#define ROUNDS 600
#define FUNCTION __attribute__((noipa)) static

static _Alignas(16) __thread char block[16];
static jmp_buf back;
static ucontext_t main_context, side_context;

FUNCTION void leak(void)
{
    __asm__ volatile("movzbl (%0), %%eax; store: mov %%rax, (%1); test $1, %%al; branch: jz 1f; nop; 1:"
                     : : "r"(key), "r"(block) : "rax", "cc", "memory");
}

FUNCTION void twice(void)
{
    leak();
}

FUNCTION void once(void)
{
    twice();
}

FUNCTION void callers(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        once();
        twice();
        twice();
    }
}

FUNCTION void descend(int depth)
{
    if (depth > 0)
        descend(depth - 1);
    else
        leak();
}

FUNCTION void recursion(void)
{
    for (int round = 0; round < ROUNDS; round++)
        descend(1 + round);
}

FUNCTION void escape(void)
{
    longjmp(back, 1);
}

FUNCTION void long_jumps(void)
{
    for (volatile int round = 0; round < ROUNDS; round++) {
        if (!setjmp(back))
            escape();
        leak();
    }
}

FUNCTION void handler(int signal)
{
    twice();
}

FUNCTION void signals(void)
{
    stack_t stack = {.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_ONSTACK};
    CHECK(sigaltstack(&stack, NULL) == 0 && sigaction(SIGUSR1, &action, NULL) == 0);
    for (int round = 0; round < ROUNDS; round++) {
        raise(SIGUSR1);
        leak();
    }
}

FUNCTION void side(void)
{
    for (;;) {
        twice();
        swapcontext(&side_context, &main_context);
    }
}

FUNCTION void coroutines(void)
{
    getcontext(&side_context);
    side_context.uc_stack = (stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
    makecontext(&side_context, side, 0);
    for (int round = 0; round < ROUNDS; round++) {
        swapcontext(&main_context, &side_context);
        leak();
    }
}

FUNCTION void *worker(void *unused)
{
    for (int round = 0; round < ROUNDS; round++)
        twice();
    return NULL;
}

FUNCTION void company(void)
{
    pthread_t thread;
    int is_child = fork() == 0;
    CHECK(pthread_create(&thread, NULL, worker, NULL) == 0);
    for (int round = 0; round < ROUNDS; round++)
        leak();
    CHECK(pthread_join(thread, NULL) == 0 && (is_child || wait(NULL) > 0));
}

#define TIMES_20(call) call call call call call call call call call call \
                       call call call call call call call call call call

FUNCTION void fan(void)
{
    TIMES_20(leak();)
}

FUNCTION void many(void)
{
    TIMES_20(fan();)
}

int main(int argc, char **argv)
{
    read_key();
    CASE(callers);
    CASE(recursion);
    CASE(long_jumps);
    CASE(signals);
    CASE(coroutines);
    CASE(company);
    CASE(many);
    return 2;
}
