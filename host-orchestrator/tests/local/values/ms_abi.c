// cc: -w -pthread
/* ms_abi keeps a double in xmm15 across a call, and uses it behind a jump table. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef long v2 __attribute__((vector_size(16)));
static v2 key[4], copy[4];

__attribute__((ms_abi, noipa)) static void callback(v2 *to, const v2 *from) { *to = *from; }
static __attribute__((ms_abi)) void (*volatile hook)(v2 *, const v2 *) = callback;

__attribute__((ms_abi, noipa)) static double pick(int n, volatile double *in) {
    double a = in[0], b = in[1], c = in[2], d = in[3], e = in[4], f = in[5], g = in[6], h = in[7], i = in[8], j = in[9];
    in[10] = a + b + c + d + e + f + g + h + i + j;
    hook(copy, key); /* a..j stay in xmm6..xmm15, as ms_abi promises */
    switch (n) {
    case 0: return a + 1; case 1: return b * 2; case 2: return c - 3; case 3: return d / 4; case 4: return e + 5;
    case 5: return f * 6; case 6: return g - 7; case 7: return h / 8; case 8: return i + 9; case 9: return j * 10;
    default: __builtin_unreachable();
    }
}

int main(int argc, char **argv) {
    double in[11] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10};
    if (read(open(argv[1], O_RDONLY), key, 64) != 64) return 2;
    printf("%g\n", pick(atoi(argv[2]), in));
}
