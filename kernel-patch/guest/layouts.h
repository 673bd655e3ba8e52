/* Converts between struct registers and the layouts in which the kernel shows registers. */
#pragma once

#include <sys/ucontext.h>
#include <sys/user.h>

#include "registers.h"

/* Offsets in the standard xsave format. */
enum { XSAVE_XMM = 160, XSAVE_FEATURES = 512, XSAVE_YMM_HIGH = 576, XSAVE_LIMIT = 16384 };
enum { SSE_AND_AVX = 6 };

enum direction { READ, WRITE };

static inline void transfer(enum direction direction, void *ours, void *kernels, size_t size)
{
    if (direction == READ)
        memcpy(ours, kernels, size);
    else
        memcpy(kernels, ours, size);
}

static inline void transfer_user_regs(enum direction direction, struct registers *ours,
                                      struct user_regs_struct *regs)
{
#define TRANSFER_FIELD(lower, upper) transfer(direction, &ours->general[upper], &regs->lower, 8);
    EACH_GENERAL(TRANSFER_FIELD)
}

/* The fxsave format is the start of the xsave format, and has only the low halves. */
static inline void transfer_fxsave(enum direction direction, struct registers *ours, void *area)
{
    for (int i = 0; i < VECTOR_COUNT; i++)
        transfer(direction, ours->vector[i], (char *)area + XSAVE_XMM + 16 * i, 16);
}

static inline void transfer_xsave(enum direction direction, struct registers *ours, void *area)
{
    CHECK((((char *)area)[XSAVE_FEATURES] & SSE_AND_AVX) == SSE_AND_AVX);
    transfer_fxsave(direction, ours, area);
    for (int i = 0; i < VECTOR_COUNT; i++)
        transfer(direction, &ours->vector[i][2], (char *)area + XSAVE_YMM_HIGH + 16 * i, 16);
}

static inline void transfer_context(enum direction direction, struct registers *ours,
                                    ucontext_t *context)
{
#define TRANSFER_GREG(lower, upper) \
    transfer(direction, &ours->general[upper], &context->uc_mcontext.gregs[REG_##upper], 8);
    EACH_GENERAL(TRANSFER_GREG)
    transfer_xsave(direction, ours, context->uc_mcontext.fpregs);
}
