/* Times the instructions that the series adds, in user mode and with warm caches. */
#include <stdio.h>
#include <time.h>

#include "xstate.h"

#define CALLS 200000
#define ROUNDS 25

/* The kernel's variables, as added_work.S lays them out. */
_Alignas(64) struct { u64 nonce, stash, next_gap, position; } regsave_cpu;
_Alignas(64) struct { char *top_of_stack; u64 *current_task; } pcpu_hot;
_Alignas(64) u64 regsave_shared_nonce;

void plain_save(void), unique_save(void), shared_nonce_save(void);

static _Alignas(64) char stack[4096];
static _Alignas(16) u64 mask[4];
static struct image image;
static u64 enabled, task;

static void moving_save(void) {
    unique_save();
    u64 x = regsave_cpu.position += 0x2545f4914f6cdd1d;
    regsave_cpu.next_gap = ((x ^ x >> 32) * 0x61c8864680b583eb >> 58) * 16;
}

static void plain_switch(void) {
    XSTATE("xsavec64", &image, enabled);
    XSTATE("xrstor64", &image, enabled);
}

static void masked_switch(void) {
    u64 masked = fpregs_xor_features(xgetbv(1) & enabled);
    mask[0] = mask[1] = mask[2] = mask[3] = mask[0] + 0x2545f4914f6cdd1d;
    fpregs_xor(mask, masked);
    XSTATE("xsavec64", &image, enabled);
    fpregs_xor(mask, masked);
    XSTATE("xrstor64", &image, enabled);
    fpregs_xor(mask, masked);
}

/* The fence keeps one call from hiding behind the next, as a change of privilege does. */
static u64 picoseconds(void (*work)(void)) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    mask[0] = mask[1] = mask[2] = mask[3] = start.tv_nsec | 1;
    fpregs_xor(mask, enabled);
    for (int i = 0; i < CALLS; i++) {
        work();
        __asm__ volatile("lfence");
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((end.tv_sec - start.tv_sec) * 1000000000 + end.tv_nsec - start.tv_nsec) * 1000 / CALLS;
}

static void compare(const char *name, void (*unpatched)(void), void (*patched)(void)) {
    long before = INT64_MAX, after = INT64_MAX;
    for (int round = 0; round < ROUNDS; round++) {
        long one = picoseconds(unpatched), other = picoseconds(patched);
        before = one < before ? one : before;
        after = other < after ? other : after;
    }
    printf("%-42s %4ld ns -> %4ld ns, %+ld ns\n", name, (before + 500) / 1000, (after + 500) / 1000,
           (after + 500) / 1000 - (before + 500) / 1000);
}

int main(void) {
    pcpu_hot.top_of_stack = stack + sizeof stack;
    pcpu_hot.current_task = &task;
    compare("General registers, entry from user mode", plain_save, moving_save);
    compare("General registers, entry from the kernel", plain_save, shared_nonce_save);
    if (!has_compacted_format())
        return 0;
    enabled = xgetbv(0) & (XFEATURE_MASK_SSE | XFEATURE_MASK_YMM);
    compare("Vector registers, AVX", plain_switch, masked_switch);
    enabled = xgetbv(0) & VECTORS;
    if (enabled == VECTORS)
        compare("Vector registers, AVX-512", plain_switch, masked_switch);
}
