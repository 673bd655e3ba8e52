/* Secrets on their way through tables, registers, signals, threads and children. */
#include <cpuid.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "probe.h"

static _Alignas(64) unsigned char out[4096], table[256];
static volatile sig_atomic_t signals;

static void tables(void)
{
    out[0] = ((volatile unsigned char *)table)[key[0]];
    SECRET(out);

    unsigned char index = key[0] & 0xfc;
    __asm__ volatile("movl $1, (%0)" : : "r"(table + index) : "memory");
    PUBLIC(table + ('k' & 0xfc));

    /* An offset pointer is public to a store. */
    __asm__ volatile("movb $1, (%0)" : : "r"(table + key[2]) : "memory");
    PUBLIC(table + '3');

    /* So is a pointer that is itself secret. */
    uintptr_t pointer = (uintptr_t)(table + 'q');
    cfx_classify(&pointer, sizeof pointer);
    __asm__ volatile("movb $1, (%0)" : : "r"(*(volatile uintptr_t *)&pointer) : "memory");
    PUBLIC(table + ('q' & 0xfc));
    PUBLIC(table + 'q');
    PUBLIC(table + ('q' | 3));
}

static void registers(void)
{
    /* The flags, saved and restored as translated code does it. */
    __asm__ volatile("cmpb $1, %3; lahf; seto %%al; xor %%ecx, %%ecx; setz %0\n"
                     "add $0x7f, %%al; sahf; setc %1; seto %2"
                     : "=m"(out[0]), "=m"(out[1]), "=m"(out[2]) : "m"(key[0]) : "rax", "rcx", "cc");
    PUBLIC(out);
    SECRET(out + 1);
    SECRET(out + 2);

    /* A frame of secret size leaves the stack pointer and return addresses public. */
    __asm__ volatile("movzbl %2, %%eax; mov %%rsp, %%rdx; sub $256, %%rsp; sub %%rax, %%rsp\n"
                     "and $-16, %%rsp; call 1f; 1: pop %0; mov %%rsp, %1; mov %%rdx, %%rsp"
                     : "=m"(out[8]), "=m"(out[16]) : "m"(key[0]) : "rax", "rdx", "cc", "memory");
    PUBLIC(out + 8);
    PUBLIC(out + 16);

    *(volatile long double *)(out + 32) = (long double)*(volatile int *)key * 3;
    SECRET(out + 39);

    static __thread volatile unsigned char local;
    local = key[0];
    SECRET(&local);
}

/* The same long run of register instructions meets public and secret input in turn. */
static void long_runs(void)
{
    for (volatile int round = 0; round < 9; round++) {
        __asm__ volatile("movd %2, %%xmm0; mov $1, %%eax\n"
                         ".rept 8; movdqa %%xmm0, %%xmm1; pxor %%xmm0, %%xmm0; por %%xmm1, %%xmm0; rol $3, %%eax; .endr\n"
                         "movd %%xmm0, %0; mov %%eax, %1"
                         : "=m"(out[0]), "=m"(out[4]) : "m"(*(round % 3 ? key : table)) : "rax", "xmm0", "xmm1", "cc", "memory");
        if (round % 3)
            SECRET(out);
        else
            PUBLIC(out);
        PUBLIC(out + 4);
    }
}

static void element_wise(void)
{
    __asm__ volatile("lea 7(%0), %%rsi; lea 8(%1), %%rdi; mov $8, %%ecx; std; rep movsb; cld"
                     : : "r"(key), "r"(out) : "rsi", "rdi", "rcx", "memory");
    PUBLIC(out);
    SECRET(out + 1);
    SECRET(out + 8);
    PUBLIC(out + 9);

    /* Only the last element is gathered from the key, and only it and the first are stored. */
    static const int32_t indices[8] = {8, 8, 8, 8, 8, 8, 8, 1}, mask[8] = {-1, [7] = -1};
    cfx_classify(out + 64, 32);
    __asm__ volatile("vmovdqu %1, %%ymm1; vmovdqu %2, %%ymm2; vpcmpeqd %%ymm0, %%ymm0, %%ymm0\n"
                     "vpgatherdd %%ymm0, (%0,%%ymm1,4), %%ymm3; vpmaskmovd %%ymm3, %%ymm2, 64(%0); vzeroupper"
                     : : "r"(out), "m"(indices), "m"(mask) : "xmm0", "xmm1", "xmm2", "xmm3", "memory");
    PUBLIC(out + 64);
    SECRET(out + 68);
    SECRET(out + 92);
}

/* Only byte 17 of ymm3 and byte 1 of xmm1 are secret across `between`. */
#define AROUND(between) \
    __asm__ volatile("vzeroall; vpinsrb $1, (%0), %%xmm1, %%xmm1; vinserti128 $1, %%xmm1, %%ymm3, %%ymm3\n" \
                     "movzbl (%0), %%r12d\n" between "\n" \
                     "vmovdqu %%ymm1, (%1); vmovdqu %%ymm3, 32(%1); mov %%r12, 64(%1); vzeroall" \
                     : : "b"(key), "r"(out) \
                     : "rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "xmm1", "xmm3", "cc", "memory")

static void check_kept_registers(void)
{
    for (int at = 0; at < 72; at++) {
        if (at == 1 || at == 32 + 17 || at == 64)
            SECRET(out + at);
        else
            PUBLIC(out + at);
    }
    CHECK(out[1] == 'k' && out[32 + 17] == 'k');
    memset(out, 0, sizeof out);
}

static void saved_state(void)
{
    AROUND("mov $7, %%eax; xor %%edx, %%edx; xsave 1024(%1); vzeroall; vmovdqu (%0), %%ymm1; xrstor 1024(%1)");
    check_kept_registers();
    AROUND("fxsave 1024(%1); movdqu (%0), %%xmm3; pxor %%xmm1, %%xmm1; fxrstor 1024(%1)");
    check_kept_registers();

    /* The first call of a function goes through the loader, which saves the argument registers. */
    AROUND("mov %%rsp, %%r13; sub $128, %%rsp; and $-16, %%rsp; call getppid@PLT; mov %%r13, %%rsp");
    check_kept_registers();
}

/* Turns the taint of the registers upside down, and mends a fault. */
static void on_signal(int number, siginfo_t *info, void *context)
{
    SECRET(&((ucontext_t *)context)->uc_mcontext.gregs[REG_R12]);
    PUBLIC(&((ucontext_t *)context)->uc_mcontext.gregs[REG_RBX]);
    __asm__ volatile("vzeroall; vmovdqu %0, %%ymm1" : : "m"(key) : "xmm1");
    if (number == SIGSEGV)
        CHECK(mprotect(info->si_addr, 1, PROT_READ | PROT_WRITE) == 0);
    signals++;
}

static void *volatile forbidden __attribute__((used));

static void signal_handlers(void)
{
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
    CHECK(sigaction(SIGUSR1, &action, NULL) == 0 && sigaction(SIGSEGV, &action, NULL) == 0);
    AROUND("mov $39, %%eax; syscall; mov %%eax, %%edi; mov $10, %%esi; mov $62, %%eax; syscall");
    check_kept_registers();

    forbidden = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    AROUND("mov forbidden(%%rip), %%rax; mov (%%rax), %%rcx");
    check_kept_registers();

    CHECK(mprotect(forbidden, 1, PROT_READ) == 0);
    AROUND("mov forbidden(%%rip), %%rax; faulting_store: mov %%r12, (%%rax)");
    check_kept_registers();
    CHECK(signals == 3);
}

static void count_signal(int number)
{
    signals++;
}

/* The loop makes no system call, and nearly all its time is spent in the analyzer. */
static void busy_loop(void)
{
    signal(SIGALRM, count_signal);
    for (int round = 1; round <= 20; round++) {
        signals = 0;
        CHECK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 2000}, NULL) == 0);
        AROUND("1: cmpl $0, signals(%%rip); je 1b");
        check_kept_registers();
    }
}

static void *copy_key(void *to)
{
    for (int round = 0; round < 20000; round++) {
        *(volatile uint32_t *)to = *(volatile uint32_t *)key + round;
        SECRET(to);
        *(volatile uint32_t *)to = round;
        PUBLIC(to);
    }
    return *(void **)key;
}

static void threads(void)
{
    pthread_t threads[4];
    for (int number = 0; number < 4; number++)
        CHECK(pthread_create(&threads[number], NULL, copy_key, out + 4 * number) == 0);
    for (int number = 0; number < 4; number++) {
        void *result;
        CHECK(pthread_join(threads[number], &result) == 0);
        SECRET(&result);
    }
}

static void wait_for_child(void)
{
    int status;
    CHECK(wait(&status) > 0 && status == 0);
}

static void children(void)
{
    if (fork() == 0) {
        SECRET(key);
        cfx_declassify(key, 1);
        _exit(0);
    }
    wait_for_child();
    SECRET(key);

    /* The child of a vfork starts with its parent's registers. */
    AROUND("mov $58, %%eax; syscall; test %%eax, %%eax; jz 1f; xor %%r12d, %%r12d; jmp 2f\n"
           "1: mov %%r12, 128(%1); xor %%edi, %%edi; mov $60, %%eax; syscall; 2:");
    wait_for_child();
    SECRET(out + 128);

    char argument[] = {'a', key[0], 0}, variable[] = {'V', '=', key[1], 0};
    char *arguments[] = {"flow", "started", argument, NULL}, *environment[] = {variable, NULL};
    if (vfork() == 0) {
        execve("missing", arguments, environment);
        execve("/proc/self/exe", arguments, environment);
        _exit(1);
    }
    wait_for_child();
}

static void started(char **argv)
{
    PUBLIC(argv[2]);
    SECRET(argv[2] + 1);
    SECRET(getenv("V"));
}

static void cpu_features(void)
{
    unsigned a, b, c, d;
    __cpuid_count(7, 0, a, b, c, d);
    printf("%u %u %u", b, c, d);
}

static volatile int ball;

/* Each waits for the other without a system call, and hands it a secret or a public byte in one granule. */
__attribute__((noipa)) static void *play(void *side)
{
    int own = side != NULL;
    for (int round = 0; round < 100; round++) {
        while (ball % 2 != own) {}
        ((volatile unsigned char *)out)[own] = own ? key[round % 8] : round;
        SECRET(key);
        PUBLIC(out);
        if (round % 25 == 24) {
            int status;
            pid_t child = fork();
            if (child == 0) {
                SECRET(out + 1);
                _exit(0);
            }
            CHECK(waitpid(child, &status, 0) == child && status == 0);
        }
        ball++;
    }
    return NULL;
}

static void spinning_threads(void)
{
    pthread_t other;
    CHECK(!pthread_create(&other, NULL, play, out));
    play(NULL);
    CHECK(!pthread_join(other, NULL));
}

int main(int argc, char **argv)
{
    if (strcmp(argv[1], "started") == 0)
        return started(argv), 0;
    read_key();
    CASE(tables);
    CASE(registers);
    CASE(long_runs);
    CASE(element_wise);
    CASE(saved_state);
    CASE(signal_handlers);
    CASE(busy_loop);
    CASE(threads);
    CASE(spinning_threads);
    CASE(children);
    CASE(cpu_features);
    return 2;
}
