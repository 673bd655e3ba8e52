// build: cc -O2
// build: cc -O2 -static
// build: cc -O2 -no-pie -fno-pie
// build: cc -O2 -static-pie
#include <setjmp.h>
#include <stdio.h>
#include <ucontext.h>

static ucontext_t caller, coroutine;
static jmp_buf back;

static void count(int limit)
{
    for (int number = 0; number < limit; number++) {
        printf("yield %d\n", number);
        swapcontext(&coroutine, &caller);
    }
}

__attribute__((noinline)) static void leap(int depth)
{
    if (depth == 0)
        longjmp(back, 42);
    leap(depth - 1);
    puts("unreachable");
}

int main(void)
{
    static char stack[65536];
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    coroutine.uc_link = &caller;
    makecontext(&coroutine, (void (*)(void))count, 1, 3);
    for (int turn = 0; turn < 4; turn++)
        swapcontext(&caller, &coroutine);

    int landed = setjmp(back);
    if (!landed)
        leap(5);
    printf("landed with %d\n", landed);
}
