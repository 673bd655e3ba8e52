/* The vector masks with XSAVEC and AVX-512, which the emulator lacks, for every set of components. */
#include <stdio.h>
#include <stdlib.h>

#include "xstate.h"

struct span {
    unsigned first, count;
};

static u64 enabled;

/* The words of a component. The vector components have no alignment of their own when compacted. */
static struct span locate(int component, int compacted) {
    unsigned size = 0, offset = 0, packed = 576, c, d;
    if (component == 1)
        return (struct span){160 / 8, 256 / 8};
    for (int earlier = 2; earlier <= component; earlier++) {
        if (enabled >> earlier & 1) {
            packed += size;
            __cpuid_count(0xd, earlier, size, offset, c, d);
        }
    }
    return (struct span){(compacted ? packed : offset) / 8, size / 8};
}

/* A component that is absent from an image is all zeros. */
static u64 word(const struct image *image, int component, int compacted, unsigned index) {
    if (!(image->words[PRESENT_WORD] >> component & 1))
        return 0;
    return image->words[locate(component, compacted).first + index];
}

static u64 random_word(void) { return (u64)random() << 42 ^ (u64)random() << 21 ^ random(); }

/* Saves and restores as the kernel does, and returns the number of things that are wrong. */
static int round_trip(u64 loaded, int compacted) {
    struct image original = {0}, initial = {0}, saved = {0}, kept = {0}, restored = {0};
    u64 value = random_word();
    _Alignas(16) u64 mask[4] = {value, value, value, value};

    for (int component = 1; component < 8; component++) {
        struct span span = loaded >> component & 1 ? locate(component, 0) : (struct span){0};
        for (unsigned i = 0; i < span.count; i++)
            original.words[span.first + i] = random_word();
    }
    original.words[PRESENT_WORD] = loaded;
    original.words[MXCSR_WORD] = initial.words[MXCSR_WORD] = MXCSR_DEFAULT;

    XSTATE("xrstor64", &original, enabled);
    u64 masked = fpregs_xor_features(xgetbv(1) & enabled);
    fpregs_xor(mask, masked);
    if (compacted)
        XSTATE("xsavec64", &saved, enabled);
    else
        XSTATE("xsave64", &saved, enabled);
    fpregs_xor(mask, masked);
    XSTATE("xsave64", &kept, enabled);
    XSTATE("xrstor64", &initial, enabled);
    XSTATE("xrstor64", &saved, enabled);
    fpregs_xor(mask, masked);
    XSTATE("xsave64", &restored, enabled);
    XSTATE("xrstor64", &initial, enabled);

    int wrong = (loaded & ~masked) != 0;
    for (int component = 1; component < 8; component++) {
        unsigned count = enabled >> component & 1 ? locate(component, 0).count : 0;
        for (unsigned i = 0; i < count; i++) {
            u64 plain = word(&original, component, 0, i);
            u64 expected = masked >> component & 1 ? plain ^ value : 0;
            wrong += word(&saved, component, compacted, i) != expected;
            wrong += word(&kept, component, 0, i) != plain;
            wrong += word(&restored, component, 0, i) != plain;
        }
    }
    return wrong;
}

int main(void) {
    int trips = 0, failures = 0;
    if (!has_compacted_format()) {
        puts("skipped: this processor has no XSAVEC");
        return 0;
    }
    enabled = xgetbv(0) & VECTORS;
    for (u64 loaded = 0; loaded <= enabled; loaded++) {
        for (int compacted = 0; compacted < 2 && !(loaded & ~enabled); compacted++, trips++) {
            int wrong = round_trip(loaded, compacted);
            if (wrong)
                fprintf(stderr, "components %#lx, compacted %d: %d wrong\n", loaded, compacted, wrong);
            failures += wrong != 0;
        }
    }
    printf("components %#lx: %d round trips, %d failed\n", enabled, trips, failures);
    return failures != 0;
}
