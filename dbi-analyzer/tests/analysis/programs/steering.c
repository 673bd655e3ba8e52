/* Secret branches, addresses and latencies, each beside the same instruction on public data.
 * Every case runs often enough to be compiled. */
#include <stdint.h>

#include "probe.h"

#define ROUNDS 640
#define ASM(text, ...) \
    __asm__ volatile(text : : __VA_ARGS__ : "rax", "rcx", "rdx", "rsi", "rdi", "xmm0", "xmm1", "xmm2", \
                     "cc", "memory")

/* Runs `text` with a secret byte in rax, and with the same byte made public. `\name` labels an instruction. */
#define BOTH(name, text, ...) \
    ASM(".macro case name, from\n movzbl (\\from), %%eax\n" text "\n.endm\n" \
        "case " #name ", %[secret]\n case public_" #name ", %[open]\n .purgem case", \
        [secret] "r"(&key[round % 64]), [open] "r"(&open_key[round % 64]), ##__VA_ARGS__)
#define EACH_ROUND for (int round = 0; round < ROUNDS; round++)

static unsigned char open_key[64];
_Alignas(4096) const uint32_t table[256] = {1};
_Alignas(64) unsigned char state[256];

static void branches(void)
{
    EACH_ROUND {
        BOTH(odd, "test $1, %%al; \\name: jnz 1f; nop; 1:");
        BOTH(far, "cmp $100, %%al; \\name: jl 1f; jmp 1f; .skip 4096; 1:");
        BOTH(counted, "and $7, %%eax; lea 1(%%rax), %%ecx; \\name: loop \\name");
        BOTH(empty, "and $1, %%eax; mov %%eax, %%ecx; \\name: jrcxz 1f; nop; 1:");
        BOTH(computed, "and $3, %%eax; shl $6, %%eax; lea 1f(%%rip), %%rcx; add %%rcx, %%rax\n"
                       "\\name: jmp *%%rax; .p2align 8; 1: .rept 4; jmp 2f; .p2align 6; .endr; 2:");
        BOTH(hinted, "cmp $'q', %%al; \\name: .byte 0x3e; je 1f; nop; 1:");
        BOTH(walk, "and $3, %%eax; mov %[state], %%rsi; lea 1(%%rsi,%%rax), %%rdx\n"
                   "1: inc %%rsi; cmp %%rsi, %%rdx; \\name: jne 1b", [state] "r"(state));
    }
}

/* Every condition, with what the processor itself made of it. */
static void conditions(void)
{
#define CONDITION(number, cc) \
    ASM("movzbl (%0), %%eax; shl $1, %%al; cmp $0x64, %%al; if_" #cc ": j" #cc " 1f; jmp 2f; 1: incl (%1); 2:", \
        "r"(&key[round % 64]), "r"(&taken[number]));
    int taken[16] = {0};
    EACH_ROUND {
        CONDITION(0, o) CONDITION(1, no) CONDITION(2, b) CONDITION(3, ae)
        CONDITION(4, e) CONDITION(5, ne) CONDITION(6, be) CONDITION(7, a)
        CONDITION(8, s) CONDITION(9, ns) CONDITION(10, p) CONDITION(11, np)
        CONDITION(12, l) CONDITION(13, ge) CONDITION(14, le) CONDITION(15, g)
    }
    for (int number = 0; number < 16; number++)
        printf("%d ", taken[number]);
}

/* In each a secret is near, and has no say but in `carry` and `near_bound`. */
static void harmless(void)
{
    EACH_ROUND {
        BOTH(chain, "mov $3, %%ecx; 1: adc %%rax, %%rax; dec %%ecx; \\name: jnz 1b");
        BOTH(carry, "mov $3, %%ecx; add $200, %%al; dec %%ecx; \\name: jc 1f; nop; 1:");
        BOTH(bit, "mov $5, %%ecx; cmp $1, %%eax; bt $2, %%ecx; \\name: jc 1f; nop; 1:");
        BOTH(same, "cmp %%eax, %%eax; \\name: je 1f; nop; 1:");
        BOTH(zeroed, "sub %%eax, %%eax; \\name: jz 1f; nop; 1:");
        BOTH(other_byte, "test $0xff00, %%eax; \\name: jz 1f; nop; 1:");
        BOTH(shifted_out, "shr $9, %%eax; test %%eax, %%eax; \\name: jz 1f; nop; 1:");
        BOTH(shifted_up, "shl $11, %%eax; test %%al, %%al; \\name: jz 1f; nop; 1:");
        BOTH(end_of_file, "cmp $-1, %%eax; \\name: je 1f; nop; 1:");
        BOTH(in_bounds, "cmp $255, %%rax; \\name: ja 1f; nop; 1:");
        BOTH(near_bound, "cmp $254, %%rax; \\name: ja 1f; nop; 1:");
        BOTH(negative, "test %%eax, %%eax; \\name: js 1f; nop; 1:");
        BOTH(no_mask, "xor %%ecx, %%ecx; test %%ecx, %%eax; \\name: jz 1f; nop; 1:");
        BOTH(in_memory, "mov %%eax, (%[state]); cmpl $256, (%[state]); \\name: jl 1f; nop; 1:",
             [state] "r"(state));
        BOTH(null, "add %[state], %%rax; cmp $0, %%rax; \\name: je 1f; nop; 1:", [state] "r"(state));
        BOTH(sum, "\\name: lea (%[state],%%rax), %%rcx", [state] "r"(state));
        BOTH(idle, "\\name: nopl (%[state],%%rax)", [state] "r"(state));
    }
}

/* Public strings whose neighbours are secret, up to the length at which glibc merges four vectors. */
static void strings(void)
{
    static _Alignas(64) char text[512], same[512];
    for (int len = 0; len < 128; len++) {
        for (int at = 0; at < 512; at++)
            text[at] = same[at] = key[at % 64];
        char *volatile start = text + 64 + len % 32, *volatile other = same + 64 + len % 7;
        memset(start, 'a', len), start[len] = 0;
        strcpy(other, start);
        CHECK(strlen(start) == len && strnlen(start, 400) == len && strchr(start, 'b') == NULL);
        CHECK(strcmp(start, other) == 0 && memcmp(start, other, len) == 0);
        CHECK(memchr(start, 0, len + 1) == start + len);
    }
}

static void secret_string(void)
{
    CHECK(strnlen((char *volatile){(char *)key}, sizeof key) == sizeof key);
}

static void addresses(void)
{
    unsigned char local[256] = {0}, *heap = calloc(256, 1);
    EACH_ROUND {
        BOTH(look_up, "mov %[table], %%rsi; \\name: mov (%%rsi,%%rax,4), %%ecx", [table] "r"(table));
        BOTH(update, "\\name: incb (%[state],%%rax)", [state] "r"(state));
        BOTH(scatter, "\\name: movb $1, (%[heap],%%rax)", [heap] "r"(heap));
        BOTH(pointer, "add %[table], %%rax; \\name: mov (%%rax), %%cl", [table] "r"(table));
        BOTH(offset, "add %[state], %%rax; \\name: movb $1, (%%rax)", [state] "r"(state));
        BOTH(local, "add %[local], %%rax; \\name: mov (%%rax), %%cl", [local] "r"(local));
        BOTH(heap, "add %[heap], %%rax; \\name: mov (%%rax), %%cl", [heap] "r"(heap));
        BOTH(translate, "\\name: xlat", "b"(table));
        BOTH(bit_field, "\\name: bt %%rax, (%[table])", [table] "r"(table));
        BOTH(prefetch, "\\name: prefetcht0 (%[table],%%rax)", [table] "r"(table));
        BOTH(string, "lea (%[table],%%rax), %%rsi; \\name: lodsb", [table] "r"(table));
        BOTH(gather, "vmovd %%eax, %%xmm0; vpbroadcastd %%xmm0, %%xmm0; vpcmpeqd %%xmm1, %%xmm1, %%xmm1\n"
                     "\\name: vpgatherdd %%xmm1, (%[table],%%xmm0,4), %%xmm2", [table] "r"(table));
    }
}

static void latencies(void)
{
    EACH_ROUND {
        BOTH(dividend, "xor %%edx, %%edx; mov $7, %%ecx; \\name: div %%ecx");
        BOTH(divisor, "mov $999, %%eax; xor %%edx, %%edx; \\name: idivb (\\from)");
        BOTH(root, "pxor %%xmm0, %%xmm0; cvtsi2sd %%eax, %%xmm0; \\name: sqrtsd %%xmm0, %%xmm1");
        BOTH(fill, "mov %%eax, %%ecx; mov %[state], %%rdi; xor %%eax, %%eax; \\name: rep stosb",
             [state] "r"(state));
        BOTH(compare, "mov \\from, %%rsi; mov \\from, %%rdi; mov $1, %%ecx; \\name: repe cmpsb");
        BOTH(sine, "fninit; movd %%eax, %%xmm0; movd %%xmm0, (%[state]); fildl (%[state])\n"
                   "\\name: fsin; fninit", [state] "r"(state));
    }
}

/* Each selects by a secret between 0x1100 and 0x1122, and then branches on either byte. */
static void merges(void)
{
#define TEST_BYTES "test %%ch, %%ch; \\name\\()_equal: jz 1f; 1: test %%cl, %%cl; \\name: jz 2f; 2:"
    EACH_ROUND {
        BOTH(general, "mov $0x1100, %%ecx; mov $0x1122, %%edx; test $1, %%al\n"
                      ".byte 0x3e; cmovz %%rdx, %%rcx;" TEST_BYTES);
        BOTH(unmarked, "mov $0x1100, %%ecx; mov $0x1122, %%edx; test $1, %%al\n"
                       "cmovz %%rdx, %%rcx;" TEST_BYTES);
        BOTH(vector, "mov $0x1100, %%ecx; vmovd %%ecx, %%xmm1; mov $0x1122, %%ecx; vmovd %%ecx, %%xmm2\n"
                     "vmovd %%eax, %%xmm0; vpbroadcastb %%xmm0, %%xmm0\n"
                     ".byte 0x3e; vpblendvb %%xmm0, %%xmm1, %%xmm2, %%xmm1; vmovd %%xmm1, %%ecx;" TEST_BYTES);
    }
}

/* Loops over ten bytes of which the last two are secret, and over a hundred public ones. */
static void partly_public(void)
{
    static unsigned char texts[2][101];
    memset(texts[0], 1, 9);
    memset(texts[1], 1, 100);
    cfx_classify(&texts[0][8], 2);
    EACH_ROUND {
        for (volatile int text = 0; text < 2; text++)
            ASM("mov %0, %%rsi; 1: inc %%rsi; cmpb $0, -1(%%rsi); again: jne 1b", "r"(texts[text]));
    }
}

/* Long enough for the thread to be restarted at its only branch several times. */
static void long_loop(void)
{
    ASM("movzbl (%0), %%ecx; shl $14, %%ecx; 1: dec %%ecx; spin: jnz 1b", "r"(key));
}

int main(int argc, char **argv)
{
    read_key();
    memcpy(open_key, key, sizeof key);
    cfx_declassify(open_key, sizeof open_key);
    CASE(branches);
    CASE(conditions);
    CASE(harmless);
    CASE(strings);
    CASE(secret_string);
    CASE(addresses);
    CASE(latencies);
    CASE(merges);
    CASE(partly_public);
    CASE(long_loop);
    return 2;
}
