/* A thread's whole register state, to load before entering the kernel and to compare after. */
#pragma once

#define GENERAL_COUNT 15
#define VECTOR_COUNT 16
#define VECTORS_OFFSET (8 * GENERAL_COUNT)

#ifndef __ASSEMBLER__
#include <stdint.h>
#include <string.h>

#include "check.h"

/* The order of `general`, by the names in struct user_regs_struct and in a signal context. */
#define EACH_GENERAL(X) \
    X(rax, RAX) X(rbx, RBX) X(rcx, RCX) X(rdx, RDX) X(rsi, RSI) X(rdi, RDI) X(rbp, RBP) X(r8, R8) \
    X(r9, R9) X(r10, R10) X(r11, R11) X(r12, R12) X(r13, R13) X(r14, R14) X(r15, R15)

#define AS_INDEX(lower, upper) upper,
enum { EACH_GENERAL(AS_INDEX) };

struct registers {
    uint64_t general[GENERAL_COUNT];
    uint64_t vector[VECTOR_COUNT][4];
};

/* Each loads the registers, does what its name says, and stores them back. */
void across_system_call(struct registers *), across_breakpoint(struct registers *);
void across_spin(struct registers *);
/* Loads the registers, counts itself in `spinning` and never returns. */
void spin_forever(struct registers *);
extern volatile int spinning;

/* Values that differ for each seed, register and lane. */
static inline struct registers pattern(uint64_t seed)
{
    uint64_t words[sizeof(struct registers) / 8];
    struct registers registers;
    for (size_t i = 0; i < sizeof words / 8; i++) {
        uint64_t product = (seed << 8 | (i + 1)) * 0x9e3779b97f4a7c15;
        words[i] = product ^ product >> 29;
    }
    memcpy(&registers, words, sizeof words);
    return registers;
}

/* What `syscall` leaves of `before`, given the result: rcx and r11 are the processor's. */
static inline struct registers after_call(struct registers before, const struct registers *found,
                                          long result)
{
    before.general[RAX] = result;
    before.general[RCX] = found->general[RCX];
    before.general[R11] = found->general[R11];
    return before;
}

#define CHECK_SAME(found, expected) CHECK(same_registers(found, expected))

static inline int same_registers(struct registers found, struct registers expected)
{
    for (size_t at = 0; at < sizeof found; at += 8) {
        uint64_t have, want;
        memcpy(&have, (char *)&found + at, 8);
        memcpy(&want, (char *)&expected + at, 8);
        if (have != want) {
            dprintf(1, "word %zu of the registers is %#lx, not %#lx\n", at / 8, have, want);
            return 0;
        }
    }
    return 1;
}
#endif
