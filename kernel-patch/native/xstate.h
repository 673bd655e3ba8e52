/* What the kernel's fpu/xor.h expects of its surroundings, and the XSAVE instructions. */
#include <cpuid.h>
#include <stdint.h>

typedef uint64_t u64;

#define XFEATURE_MASK_SSE (1 << 1)
#define XFEATURE_MASK_YMM (1 << 2)
#define XFEATURE_MASK_OPMASK (1 << 5)
#define XFEATURE_MASK_ZMM_Hi256 (1 << 6)
#define XFEATURE_MASK_Hi16_ZMM (1 << 7)
#define VECTORS 0xe6

#include "arch/x86/kernel/fpu/xor.h"

#define MXCSR_WORD 3
#define MXCSR_DEFAULT 0x1f80
#define PRESENT_WORD 64

struct image {
    u64 words[512];
} __attribute__((aligned(64)));

#define XSTATE(instruction, image, features) \
    __asm__ volatile(instruction " (%0)" : : "r"(image), "a"((unsigned)(features)), "d"(0) : "memory")

static inline u64 xgetbv(unsigned index) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(index));
    return low | (u64)high << 32;
}

/* Whether the processor has XSAVEC, and says which components are in use. */
static inline int has_compacted_format(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(0xd, 1, &a, &b, &c, &d) && (a & 6) == 6;
}
