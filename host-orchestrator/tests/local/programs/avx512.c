// cc: -pthread
/* With LIBRARY, a cipher that uses all the registers of AVX-512 if `cpuid` shows it. With GATHER it also has an
   instruction that cfx does not translate. Otherwise a program that calls it from two threads and a signal handler:
   avx512 KEY ROUNDS, or avx512 alone to print what the program and the library are shown. */
#include <cpuid.h>
#include <immintrin.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/time.h>

enum { VECTORS = 30, BYTES = 64 * VECTORS + 80 };

static int sees_avx512(void)
{
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ebx & bit_AVX512BW;
}

int library_sees_avx512(void);
void encrypt(uint8_t *state, int rounds);

#ifdef LIBRARY
typedef uint64_t Vector __attribute__((vector_size(64), aligned(1)));

int library_sees_avx512(void) { return sees_avx512(); }

__attribute__((target("aes"))) __m128i whiten(__m128i block, __m128i key)
{
#pragma GCC unroll 10
    for (int round = 0; round < 10; round++) block = _mm_aesenc_si128(block, key);
    return block;
}

/* The runtime is entered twice in each round, with all vectors live. */
#define MIX(last_step)                                                                         \
    Vector vectors[VECTORS], *memory = (Vector *)state;                                        \
    _Pragma("GCC unroll 30") for (int at = 0; at < VECTORS; at++) vectors[at] = memory[at];    \
    for (int round = 0; round < rounds; round++) {                                             \
        _Pragma("GCC unroll 30") for (int at = 0; at < VECTORS; at++) {                        \
            vectors[at] += (vectors[(at + 1) % VECTORS] >> 7) ^ memory[(at + 3) % VECTORS];    \
            memory[at] = vectors[at] << 3;                                                     \
        }                                                                                      \
        long call = SYS_getpid;                                                                \
        __asm__ volatile("pause; syscall" : "+a"(call) : : "rcx", "r11", "memory");            \
        last_step;                                                                             \
    }                                                                                          \
    _Pragma("GCC unroll 30") for (int at = 0; at < VECTORS; at++) memory[at] ^= vectors[at];

/* Stores some bytes by a public count, and others by a secret. */
__attribute__((target("avx512bw"))) static void encrypt_wide(uint8_t *state, int rounds)
{
    uint8_t *tail = state + 64 * VECTORS + 3;
    MIX({
        __m512i value = (__m512i)vectors[0];
        _mm512_mask_storeu_epi8(tail, (1ull << round % 64) - 1, value);
        _mm512_mask_storeu_epi8(tail + 5, _mm512_movepi8_mask((__m512i)vectors[1]), value);
    })
}

static void store_selected(uint8_t *tail, int count, const Vector *pair)
{
    const uint8_t *value = (const uint8_t *)&pair[0], *selector = (const uint8_t *)&pair[1];
    memcpy(tail, value, count);
    for (int at = 0; at < 64; at++) tail[5 + at] ^= (tail[5 + at] ^ value[at]) & -(selector[at] >> 7);
}

#ifdef GATHER
__attribute__((target("avx512f"))) __m512i gather(const void *table, __m512i indices)
{
    return _mm512_i64gather_epi64(indices, table, 8);
}
#endif

void encrypt(uint8_t *state, int rounds)
{
    if (sees_avx512()) return encrypt_wide(state, rounds);
    MIX(store_selected(state + 64 * VECTORS + 3, round % 64, vectors))
}
#else
static uint8_t states[3][BYTES];
static int rounds;

static void on_tick(int signal) { encrypt(states[2], signal / SIGALRM); }

static void *second(void *state)
{
    encrypt(state, rounds);
    return NULL;
}

int main(int count, char **arguments)
{
    if (count < 3) return printf("%d %d\n", sees_avx512(), library_sees_avx512()) < 0;
    FILE *key = fopen(arguments[1], "rb");
    if (!key || fread(states[0], 1, 64, key) != 64) return 1;
    for (int at = 64; at < BYTES; at++) states[0][at] = states[0][at - 61] + at;
    memcpy(states[1], states[0] + 1, BYTES - 1);
    rounds = atoi(arguments[2]);

    /* The same values go to the same places twice. */
    for (int again = 0; again < 2; again++) {
        memcpy(states[2], states[0], BYTES);
        encrypt(states[2], 2);
    }
    pthread_t thread;
    pthread_create(&thread, NULL, second, states[1]);
    sigset_t ticks;
    sigemptyset(&ticks);
    sigaddset(&ticks, SIGALRM);
    signal(SIGALRM, on_tick);
    if (rounds > 1000) setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL);
    raise(SIGALRM);
    encrypt(states[0], rounds);
    pthread_join(thread, NULL);
    sigprocmask(SIG_BLOCK, &ticks, NULL);
    return fwrite(states, BYTES, 2, stdout) != 2;
}
#endif
