// build: every kind
// The program's own SIGSEGV handler, wild pointers in system calls, and a crash.
#include <errno.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static char *page;
static sigjmp_buf escape;
static volatile int repairs, deepest;

static void on_fault(int signal, siginfo_t *info, void *context)
{
    if ((char *)info->si_addr != page + 8)
        siglongjmp(escape, 1);
    repairs++;
    mprotect(page, 4096, PROT_READ | PROT_WRITE);
}

__attribute__((noinline)) static int overflow(int depth)
{
    volatile char frame[1000];
    frame[0] = deepest = depth;
    return overflow(depth + 1) + frame[0];
}

int main(void)
{
    static char alternate[65536];
    sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK}, NULL);

    page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(page, 7, 4096);
    volatile long *words = (volatile long *)page;
    mprotect(page, 4096, PROT_READ);
    if (!sigsetjmp(escape, 1))
        words[100] = 1;
    words[1] += 5;
    printf("repairs %d, words %lx %lx\n", repairs, words[1], words[100]);

    if (!sigsetjmp(escape, 1))
        overflow(0);
    struct rlimit limit;
    getrlimit(RLIMIT_STACK, &limit);
    limit.rlim_cur = limit.rlim_max < 64 << 20 ? limit.rlim_max : 64 << 20;
    setrlimit(RLIMIT_STACK, &limit);
    if (!sigsetjmp(escape, 1))
        overflow(0);
    printf("the stack grew past 32 MB: %d\n", deepest > 32000);
    puts("overflowed");

    void *volatile wild = (void *)8;
    int ends[2];
    printf("%d", pipe(ends));
    printf(" %zd", write(ends[1], wild, 4));
    printf(" %s", strerror(errno));
    printf(" %d", access(wild, F_OK));
    printf(" %s\n", strerror(errno));

    fflush(stdout);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    signal(SIGSEGV, SIG_DFL);
    *(volatile int *)wild = 0;
}
