// cc: -pthread -Wno-unused-but-set-variable -fno-strict-aliasing -Wl,-z,now
/* leaks KEY_FILE CASE...: each case lets a key of 64 bytes, or the hexadecimal one in $K, show in repeating
 * blocks. The part to trace lies between two calls of getppid.
 */
#include <fcntl.h>
#include <immintrin.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define APART __attribute__((noipa)) static
#define TRACED(...) do { getppid(); __VA_ARGS__; getppid(); } while (0)

/* One bit of each byte, to keep the traces short. */
#define FOR_BITS(bytes) for (int at = 0, bit; at < 64 && (bit = (bytes)[at] >> at % 8 & 1, 1); at++)

static const char *key_file;
static _Alignas(16) unsigned char key[64], other[64];
static _Alignas(16) volatile unsigned slot[4], spare[4];
static _Alignas(16) volatile uint64_t word[2];

APART void store_bits(const unsigned char *bytes)
{
    FOR_BITS(bytes) slot[0] = bit;
}

APART void clear(volatile unsigned *place)
{
    *place = 0;
}

static void *idle(void *unused)
{
    return unused;
}

static void start_a_thread(void)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, idle, NULL) || pthread_join(thread, NULL))
        exit(4);
    /* Whether the join had to wait is chance. This overwrites what its call left behind. */
    syscall(SYS_getegid);
}

/* Gives the helpers of the other cases a profile without secrets. */
APART void public(void)
{
    other[0] = getenv("K")[0] ^ key[0];
    store_bits((const unsigned char[64]){1, 0, 1});
    clear(spare);
    for (int round = 0; round < 3; round++)
        word[1] = key[0];
}

APART void plain(void)
{
    TRACED(FOR_BITS(key) slot[0] = bit);
}

APART void exponent(void)
{
    TRACED(store_bits(key));
}

APART void atomic(void)
{
    static _Alignas(16) atomic_uint shared;
    TRACED(FOR_BITS(key) shared = bit);
}

APART void x87(void)
{
    static volatile long double sum;
    TRACED(FOR_BITS(key) sum = *(volatile int *)&(int){bit});
    /* Later cases are not to find the x87 registers secret. */
    __asm__ volatile("fninit" : : "m"(sum));
}

APART void environment(void)
{
    const unsigned char *digits = (unsigned char *)getenv("K");
    TRACED(store_bits(digits); store_bits(digits + 64));
}

/* A wipe that keeps the mask would be silent just if the bit was 0. */
APART void wipe(void)
{
    start_a_thread();
    TRACED(FOR_BITS(key) slot[0] = bit, clear(slot));
}

/* A conditional copy in constant time. */
__attribute__((target("avx2"))) APART void selector(void)
{
    TRACED(FOR_BITS(key) _mm_maskstore_epi32((int *)slot, _mm_set1_epi32(-bit), _mm_set1_epi32(at)));
}

APART void mapped_key(void)
{
    static volatile size_t size = 32;
    const unsigned char *mapped = mmap(NULL, 64, PROT_READ, MAP_PRIVATE, open(key_file, O_RDONLY), 0);
    start_a_thread();
    TRACED(memcpy(other, mapped, size); slot[0] = other[0]; memcpy(other, mapped + 32, size));
}

APART void own_file(void)
{
    int file = open("own.cache", O_RDWR | O_CREAT | O_TRUNC, 0600);
    if (write(file, key, 64) != 64 || pread(file, other, 64, 0) != 64 || unlink("own.cache"))
        exit(4);
    TRACED(store_bits(other));
}

APART void rare_path(void)
{
    TRACED(word[0] = *(uint64_t *)key; word[0] = *(uint64_t *)(key + 32));
}

APART void to_hex(unsigned char *digits, uint64_t number)
{
    for (int at = 15; at >= 0; at--, number >>= 4)
        digits[at] = "0123456789abcdef"[number & 15];
}

APART void hex(void)
{
    start_a_thread();
    TRACED(to_hex(other, *(uint64_t *)key); to_hex(other, *(uint64_t *)(key + 32)));
}

/* Decoders of bech32 and base58 look each character up. The position is all that they keep. */
APART void alphabet(void)
{
    static _Alignas(64) char letters[] = "abcdefghijklmnop";
    static char *volatile text = letters;
    TRACED(for (int at = 0; at < 64; at++) {
        int letter = 'a' + (key[at] & 15);
        word[0] = (char *)memchr(text, letter, 16) - text;
        slot[0] = strchr(text, letter) - text;
        spare[0] = strrchr(text, letter) - text;
    });
}

APART void implicit_flow(void)
{
    TRACED(FOR_BITS(key) {
        int sign = 1;
        if (bit) {
            __asm__ volatile("");
            sign = -1;
        }
        spare[0] = sign;
    });
}

APART void secret_index(void)
{
    static _Alignas(64) volatile unsigned buckets[4][4];
    TRACED(for (int at = 0; at < 64; at++) buckets[key[at] & 3][0] = 1 + at / 8);
}

static void tick(int number)
{
    (void)number;
}

APART void signal_frame(void)
{
    long self = getpid();
    signal(SIGUSR1, tick);
    FOR_BITS(key) {
        register long secret __asm__("r12") = bit;
        long call = SYS_kill;
        __asm__ volatile("syscall" : "+a"(call), "+r"(secret) : "D"(self), "S"(SIGUSR1) : "rcx", "r11", "memory");
    }
}

#define CASE(function) \
    if (!strcmp(argv[at], #function)) \
        function()

int main(int argc, char **argv)
{
    key_file = argv[1];
    if (read(open(key_file, O_RDONLY), key, sizeof key) != sizeof key)
        return 3;
    for (int at = 2; at < argc; at++) {
        CASE(public);
        CASE(plain);
        CASE(exponent);
        CASE(atomic);
        CASE(x87);
        CASE(environment);
        CASE(wipe);
        CASE(selector);
        CASE(mapped_key);
        CASE(own_file);
        CASE(rare_path);
        CASE(hex);
        CASE(alphabet);
        CASE(implicit_flow);
        CASE(secret_index);
        CASE(signal_frame);
    }
}
