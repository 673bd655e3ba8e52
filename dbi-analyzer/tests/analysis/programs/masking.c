/* Uses the processor as a hardened program does: masks behind gs, and a thread block behind fs.
 * Once fs has moved, libc cannot be called. The test defines the addresses. */
#include <asm/prctl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "probe.h"

#define BOUNDARY ((unsigned char *)THREAD_AREA + BOUNCE)

static _Alignas(64) uint64_t data[8] __attribute__((used));
static uint64_t *masks;
static volatile int faults, thread_done;

static long call(long number, long a, long b, long c)
{
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}

#define REQUIRE(condition) (void)((condition) || call(SYS_exit_group, __LINE__, 0, 0))

static void reserve(uint64_t start, uint64_t length)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    CHECK(mmap((void *)start, length, PROT_NONE, flags, -1, 0) == (void *)start);
}

static void open_up(uint64_t start, uint64_t length)
{
    REQUIRE(call(SYS_mprotect, start & -4096, length, PROT_READ | PROT_WRITE) == 0);
}

static void operand_forms(void)
{
    uint64_t value;
    __asm__ volatile("movq $1, %%gs:(%0); movq $2, %%gs:-8(%0,%1,8); movq $3, %%gs:data+16(%%rip)\n"
                     "movq $4, %%gs:data+24; movq $5, %%gs:-0x80000000(,%2,4)\n"
                     "mov $6, %%eax; movabs %%rax, %%gs:data+40"
                     : : "r"(data), "r"(2L), "r"(((uint64_t)&data[4] + 0x80000000) / 4) : "rax", "memory");
    for (int at = 0; at < 6; at++)
        REQUIRE(masks[at] == at + 1 && data[at] == 0);

    /* The carry survives. */
    __asm__ volatile("stc; mov %%gs:data(%%rip), %0; adc %%gs:8(%1), %0; xor %%gs:data+16(%%rip), %0"
                     : "=&r"(value) : "r"(data) : "cc", "memory");
    REQUIRE(value == ((1 + 2 + 1) ^ 3));

    __asm__ volatile("vpcmpeqd %%ymm0, %%ymm0, %%ymm0; vpxor %%ymm1, %%ymm1, %%ymm1\n"
                     "vpgatherqq %%ymm0, %%gs:8(%1,%%ymm1,8), %%ymm2; vpxor %%gs:data(%%rip), %%ymm2, %%ymm2\n"
                     "vpcmpeqd %%xmm0, %%xmm0, %%xmm0; vpmaskmovq %%xmm2, %%xmm0, %%gs:32(%1)\n"
                     "lea 48(%1), %%rdi; gs maskmovdqu %%xmm0, %%xmm2; mfence; mov %%rdi, %0; vzeroupper"
                     : "=r"(value) : "r"(data) : "rdi", "xmm0", "xmm1", "xmm2", "memory");
    REQUIRE(masks[4] == 3 && masks[5] == 0 && masks[6] == 3 && data[6] == 0);
    REQUIRE(value == (uint64_t)&data[6]);

    __asm__ volatile("lea 1f(%%rip), %%rax; mov %%rax, %%fs:64; jmp *%%fs:64; ud2; 1:" : : : "rax");
}

static void on_fault(int number, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    REQUIRE((uint64_t)info->si_addr == SHADOW_BASE + (1L << 36) + 4096 * faults);
    REQUIRE(registers[REG_RAX] == 11 && registers[REG_RDX] == 22 && registers[REG_EFL] & 1);
    REQUIRE((unsigned char *)&number > (unsigned char *)THREAD_AREA);
    open_up((uint64_t)info->si_addr, 1);
    faults++;
}

static void faulting_operands(void)
{
    uint64_t a = 11, d = 22;
    __asm__ volatile("stc; mov %%rdx, %%gs:(%2); mov %%gs:4096(%2), %%rdx"
                     : "+a"(a), "+d"(d) : "c"(1L << 36) : "cc", "memory");
    REQUIRE(faults == 2 && a == 11 && d == 0);
}

static int in_thread(void *unused)
{
    uint64_t mask;
    __asm__ volatile("mov %%gs:data(%%rip), %0; movq $9, %%fs:8" : "=r"(mask) : : "memory");
    __asm__ volatile("mov %0, %%fs:16" : : "r"(*(uint64_t *)key) : "memory");
    thread_done = mask;
    return 0;
}

static void second_thread(void)
{
    uint64_t *block = (uint64_t *)(THREAD_AREA + THREAD_AREA_SIZE);
    open_up((uint64_t)block, 1 << 20);
    int flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SETTLS;
    REQUIRE(clone(in_thread, block + (1 << 16), flags, NULL, NULL, block, NULL) > 0);
    while (!thread_done)
        call(SYS_sched_yield, 0, 0, 0);
    REQUIRE(thread_done == masks[0] && block[1] == 9);
    __asm__ volatile("other_thread_block: testb $0, %0" : : "m"(block[2]) : "cc");
}

static void store_key(int masked)
{
    /* The generator's seed and a mask from rdrand are no secrets, unlike other randomness. */
    REQUIRE(call(SYS_getrandom, THREAD_AREA, 16, 0) == 16);
    REQUIRE(call(SYS_getrandom, (long)BOUNDARY + 64, 16, 0) == 16);
    __asm__ volatile("drawn: testb $0, %0" : : "m"(BOUNDARY[64]) : "cc");
    for (int round = 0; round < 100; round++) {
        uint64_t mask = 0;
        if (masked)
            __asm__ volatile("1: ds rdrand %0; jnc 1b; add %%fs:0, %0" : "=r"(mask) : : "cc");
        __asm__ volatile("mask_store: mov %0, %%gs:data(%%rip); xor key(%%rip), %0\n"
                         "data_store: mov %0, data(%%rip)\n"
                         "xor %%gs:data(%%rip), %0; mov %0, (%1)"
                         : "+&r"(mask) : "r"(BOUNDARY) : "cc", "memory");
        REQUIRE(mask == *(uint64_t *)key);
    }
}

static uint64_t draw(void)
{
    static uint64_t state;
    return state += 0x9e3779b97f4a7c15;
}

#define STORE(label, place, value) \
    __asm__ volatile(#label ": mov %1, %0" : "=m"(place) : "r"(value) : "memory")

#define SECRET_WORD (*(volatile uint64_t *)key)
#define IN_AREA(offset) (*(volatile uint64_t *)(THREAD_AREA + (offset)))

static void put(int at, uint64_t value)
{
    uint64_t mask = draw();
    *(volatile uint64_t *)&masks[at] = mask;
    *(volatile uint64_t *)&data[at] = value ^ mask;
}

/* No store here leaves a block as it was, so only the rule can tell them apart. */
static void rules(void)
{
    volatile uint64_t *mask = &masks[6];
    for (int round = 0; round < 200; round++) {
        *mask = draw();
        STORE(fresh, data[6], SECRET_WORD ^ draw());
        STORE(used_twice, data[6], SECRET_WORD ^ draw());
        *mask = *mask ^ 0x80;
        STORE(only_retagged, data[6], SECRET_WORD ^ draw());
        *(volatile uint32_t *)mask = draw();
        STORE(half_new, data[6], SECRET_WORD ^ draw());
        *mask = 0;
        STORE(zero, data[6], SECRET_WORD ^ draw());
        *mask = draw();
        data[6] = draw();
        __asm__ volatile("" : : : "memory");
        STORE(used_up, data[6], SECRET_WORD ^ draw());

        put(6, SECRET_WORD);
        STORE(wiped_under_kept_mask, data[6], draw());
        put(6, SECRET_WORD);
        *mask = 0;
        STORE(wiped, data[6], (uint64_t)0);

        uint8_t *last = (uint8_t *)&data[6] + 7;
        put(6, (uint32_t)SECRET_WORD);
        STORE(beside, *last, (uint8_t)round);
        ((volatile uint8_t *)mask)[7] = 0;
        STORE(narrows_mask, *last, (uint8_t)(round + 1));
        put(6, SECRET_WORD);
        STORE(over_part, *last, (uint8_t)round);

        put(6, SECRET_WORD);
        uint64_t word = SECRET_WORD ^ draw();
        __asm__ volatile("atomic: xchg %1, %0" : "+m"(data[6]), "+r"(word) : : "memory");

        IN_AREA(OPERAND) = draw();
        STORE(staged, IN_AREA(OPERAND + 8), SECRET_WORD);
        STORE(staged_again, IN_AREA(OPERAND + 8), SECRET_WORD ^ draw());
        STORE(on_own_stack, IN_AREA(BOUNCE - 16), SECRET_WORD);
    }
}

#define SPILL(label, load, mask, store, slot)                                                     \
    __asm__ volatile(load "; " mask "\n" #label ": " store ", %%fs:%c2; vzeroupper"               \
                     : : "r"(SECRET_WORD ^ draw()), "i"(UNUSED_MASK), "i"(slot) : "rax", "xmm0", "xmm1", "memory")
#define SPILL_VECTOR(label, mask, slot) \
    SPILL(label, "vmovq %0, %%xmm0; vpbroadcastq %%xmm0, %%ymm0", mask, "vmovdqa %%ymm0", slot)

static void spills(void)
{
    for (int round = 0; round < 200; round++) {
        for (int lane = 0; lane < 4; lane++)
            IN_AREA(UNUSED_MASK + 8 * lane) = draw();
        SPILL_VECTOR(spilled, "vpxor %%fs:%c1, %%ymm0, %%ymm0", SPILLS);
        SPILL_VECTOR(spilled_again, "vpxor %%fs:%c1, %%ymm0, %%ymm0", SPILLS);
        SPILL_VECTOR(spilled_plain, "nop", SPILLS + 64);
        SPILL_VECTOR(other_masked, "vpxor %%fs:%c1, %%ymm0, %%ymm1", SPILLS + 64);
        SPILL_VECTOR(half_masked, "vpxor %%fs:%c1, %%xmm0, %%xmm0", SPILLS + 64);
        SPILL(word_spilled, "mov %0, %%rax", "xor %%fs:%c1, %%rax", "mov %%rax", SPILLS + 136);
        SPILL(word_spilled_plain, "mov %0, %%rax", "nop", "mov %%rax", SPILLS + 152);
        IN_AREA(UNUSED_MASK) = draw();
        SPILL_VECTOR(half_stalled, "vpxor %%fs:%c1, %%ymm0, %%ymm0", SPILLS);
    }
}

/* What is computed from a secret, and is public all the same. */
static void publications(void)
{
    for (int round = 0; round < 200; round++) {
        uint64_t word = SECRET_WORD, index = word & 8;
        __asm__ volatile("mov %0, %%fs:%c2; mov %%fs:%c2, %0; from_tags: mov %0, data+32(%%rip)\n"
                         "mov %%gs:data(%1), %0; from_shadow: mov %0, data+32(%%rip)\n"
                         ".byte 0x3e; lea 1(%1), %0; from_marked: mov %0, data+32(%%rip)\n"
                         "lea 1(%1), %0; from_unmarked: mov %0, data+40(%%rip)\n"
                         "movq %0, %%mm0; emms; movq %%mm0, %0; emms; from_emptied: mov %0, data+40(%%rip)"
                         : "+&r"(word) : "r"(index), "i"(TAGS) : "memory");
    }
}

/* Leaves for `1:` through a frame that no signal made, with the key in r13. */
static void own_frame(void)
{
    static ucontext_t frame;
    greg_t *registers = frame.uc_mcontext.gregs;
    registers[REG_R13] = *(uint64_t *)key;
    registers[REG_CSGSFS] = 0x33;
    frame.uc_stack.ss_flags = SS_DISABLE;
    /* The kernel reads only the first word, where a real frame goes on with its signal. */
    frame.uc_sigmask.__val[1] = 0x525f325f;
    __asm__ volatile("mov %%rsp, %0; lea 1f(%%rip), %%rax; mov %%rax, %1\n"
                     "mov %2, %%rsp; mov $15, %%eax; syscall\n"
                     "1: from_own_frame: mov %%r13, data+32(%%rip); xor %%r13d, %%r13d"
                     : "=m"(registers[REG_RSP]), "=m"(registers[REG_RIP]) : "c"(&frame) : "rax", "memory");
}

int main(int argc, char **argv)
{
    read_key();
    reserve(1L << 38, (1L << 40) - (1L << 38));
    reserve(SHADOW_BASE - (2L << 30), (2L << 30) + (5L << 40));
    reserve(THREAD_AREA, THREAD_AREAS_END - THREAD_AREA);
    masks = (uint64_t *)(SHADOW_BASE + (uint64_t)data);
    open_up((uint64_t)masks, 4096);
    open_up(THREAD_AREA, 1 << 20);
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    CHECK(sigaltstack(&(stack_t){.ss_sp = (char *)THREAD_AREA + SIGNAL_STACK, .ss_size = 1 << 16}, NULL) == 0);
    CHECK(sigaction(SIGSEGV, &action, NULL) == 0);

    REQUIRE(call(SYS_arch_prctl, ARCH_SET_GS, SHADOW_BASE, 0) == GS_BASE_EMULATED);
    REQUIRE(call(SYS_arch_prctl, ARCH_SET_FS, THREAD_AREA, 0) == 0);
    operand_forms();
    faulting_operands();
    if (argv[1][0] == 'r')
        rules(), spills(), publications();
    else
        second_thread();
    store_key(argv[1][0] != 'z');
    own_frame();
    call(SYS_exit_group, 0, 0, 0);
}
