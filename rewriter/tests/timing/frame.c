/* What a random program starts from. It needs no C library, and prints a digest of all that it computed. */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long u64;
typedef u64 loose __attribute__((aligned(1)));
typedef u32 lanes __attribute__((vector_size(32)));
struct all { u64 words[4]; };

#define SUBJECT __attribute__((section("subject")))

u64 words[4];
u8 bytes[32];
lanes wide;

static inline __attribute__((always_inline)) void fill(u8 *start, u8 byte, u64 count)
{
    __asm__ volatile("rep stosb" : "+D"(start), "+c"(count) : "a"(byte) : "memory");
}

FUNCTIONS

__attribute__((force_align_arg_pointer)) void _start(void)
{
    u64 digest = 1, own[4] = {1, 2, 3, 4};
    for (int round = 0; round < 40; round++) {
        digest += LAST(digest, digest >> 31, own);
        for (int at = 0; at < 32; at++) {
            digest += words[at % 4] + own[at % 4] + bytes[at] + wide[at % 8];
            digest = (digest ^ digest >> 29) * 0x9e3779b97f4a7c15;
        }
    }
    char text[16];
    for (int at = 0; at < 16; at++)
        text[at] = 'a' + (digest >> 4 * at & 15);
    long written = 1;
    __asm__ volatile("syscall" : "+a"(written) : "D"(1), "S"(text), "d"(16) : "rcx", "r11", "memory");
    __asm__ volatile("syscall" : : "a"(60), "D"(0));
}
