// build: every kind -mavx2 -lm
// x87, string and masked vector instructions, also right beside a page that must not be touched.
#include "show.h"
#include <fenv.h>
#include <immintrin.h>
#include <math.h>

static void x87(void)
{
    volatile long double values[3] = {1.0L / 3, 1e4000L, -7};
    volatile short truncated = values[2] * 100 * values[0];
    unsigned char decimal[10];
    fenv_t saved;
    fegetenv(&saved);
    fesetround(FE_UPWARD);
    values[1] = sqrtl(values[1]) / values[2];
    fesetenv(&saved);
    __asm__ volatile("fldt %1; fbstp %0" : "=m"(decimal) : "m"(values[2]));
    SAY("%La %La %d %x %x\n", values[1], fmodl(values[1], 11) + expl(values[0]), truncated, decimal[0], decimal[9]);
}

static void strings(char *edge)
{
    char *text = strcpy(edge - 27, "abcdefghijklmnopqrstuvwxyz"), *to = text + 1, *from = text;
    long count = 5;
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
    to = text + 22, from = text + 19, count = 3;
    __asm__ volatile("std; rep movsw; cld" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
    to = text + 7, count = 2;
    __asm__ volatile("rep stosl" : "+D"(to), "+c"(count) : "a"(0x34333231) : "memory");
    to = text, count = -1;
    __asm__ volatile("repne scasb" : "+D"(to), "+c"(count) : "a"(0) : "memory", "cc");
    SAY("%s %ld\n", text, count);
    to = text, from = "aaaab", count = 100;
    __asm__ volatile("repe cmpsb" : "+D"(to), "+S"(from), "+c"(count) : : "memory", "cc");
    SHOW(count);
}

static void masked_vectors(char *edge)
{
    int *last = (int *)edge - 3, lanes[8];
    volatile int three = 3;
    __m256i order = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), first = _mm256_cmpgt_epi32(_mm256_set1_epi32(three), order);
    _mm256_maskstore_epi32(last, first, _mm256_slli_epi32(order, 9));
    __m256i loaded = _mm256_maskload_epi32(last, first);
    __m256i gathered = _mm256_mask_i32gather_epi32(order, last, order, first, 4);
    _mm256_storeu_si256((void *)lanes, _mm256_add_epi32(loaded, gathered));
    _mm_maskmoveu_si128(_mm_set1_epi8('#'), _mm_set1_epi16(0x80), edge - 27);
    SAY("%d %d %d %d %.15s\n", lanes[1], lanes[2], lanes[3], lanes[7], edge - 27);
}

int main(void)
{
    char *edge = (char *)anonymous(2 * PAGE, READ_WRITE, MAP_PRIVATE) + PAGE;
    mprotect(edge, PAGE, PROT_NONE);
    x87(), strings(edge), masked_vectors(edge);
}
