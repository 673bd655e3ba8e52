// cc: -pthread
/* tables KEY_FILE CASE[=NUMBER]...: indexes tables of every shape with the key, and prints a digest for
 * each case. A number changes the case's surroundings, and not its path.
 */
#include "../../../../include/cfx.h"
#include <emmintrin.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#define APART __attribute__((noipa)) static
#define EACH(at, count) for (unsigned at = 0; at < (count); at++)
#define X4(n) (n) * 167 + 13, (n) * 59 + 101, (n) * 211 + 7, (n) * 31 + 199
#define X16(n) X4(n), X4(n + 4), X4(n + 8), X4(n + 12)
#define X64(n) X16(n), X16(n + 16), X16(n + 32), X16(n + 48)
#define X256 X64(0), X64(64), X64(128), X64(192)
#define PAGE 4096

static uint8_t key[64];
static const uint32_t words[256] = {X256};

APART void fill(void *table, unsigned length)
{
    EACH(at, length) ((volatile uint8_t *)table)[at] = at * 37 + (at >> 8);
}

APART uint64_t constants(long unused)
{
    static const char letters[] = "the quick brown fox jumps over the lazy dog and the sleeping cat";
    static const uint16_t halves[256] = {X256};
    static const uint64_t longs[64] = {X64(0)};
    uint64_t sum = unused;
    EACH(at, 64) {
        sum = sum * 31 + letters[key[at] & 63];
        sum ^= words[sum & 255] + (int16_t)halves[sum >> 8 & 255] + longs[key[at] >> 2];
    }
    return sum;
}

APART uint64_t odd_shapes(long unused)
{
    static struct { uint64_t first, second, third; } triples[32];
    static struct { uint32_t value, padding[31]; } sparse[16];
    static __thread uint32_t own[64];
    static __m128i vectors[16];
    static uint8_t bytes[80];
    fill(triples, sizeof triples), fill(sparse, sizeof sparse), fill(own, sizeof own);
    fill(vectors, sizeof vectors), fill(bytes, sizeof bytes);
    __m128i wide = _mm_setzero_si128();
    uint64_t sum = unused;
    EACH(at, 64) {
        uint32_t unaligned;
        memcpy(&unaligned, bytes + (key[at] & 63), sizeof unaligned);
        wide = _mm_add_epi8(wide, vectors[key[at] >> 4]);
        sum = sum * 31 + triples[key[at] & 31].second + sparse[key[at] & 15].value + unaligned;
        sum ^= own[key[at] >> 2] + (words + 128)[(int8_t)key[at]];
    }
    return sum + _mm_cvtsi128_si64(wide);
}

APART uint64_t look_up(const uint32_t *table)
{
    uint64_t sum = 0;
    EACH(at, 64) sum = sum * 31 + table[key[at]];
    return sum;
}

/* One function meets a constant table, a writable one, and masked ones on the heap and the stack. */
APART uint64_t anywhere(long unused)
{
    static uint32_t built[256] = {X256};
    uint32_t local[256], *heap = malloc(sizeof local);
    built[0] = unused;
    EACH(at, 256) local[at] = heap[at] = key[at % 64] * at;
    return unused + look_up(words) + 3 * look_up(built) + 5 * look_up(heap) + 7 * look_up(local);
}

APART uint64_t shuffle(long unused)
{
    static uint8_t state[256];
    uint8_t other = 0;
    uint64_t sum = unused;
    EACH(at, 256) ((volatile uint8_t *)state)[at] = at;
    EACH(at, 256) {
        uint8_t kept = state[at];
        other += kept + key[at % 64];
        state[at] = state[other];
        state[other] = kept;
    }
    EACH(at, 256) sum = sum * 31 + state[at];
    return sum;
}

APART uint64_t count_into(uint32_t *counts)
{
    uint64_t sum = 0;
    EACH(at, 64) counts[key[at] & 15] += at;
    EACH(at, 16) sum = sum * 31 + counts[at];
    return sum;
}

APART uint64_t count(long unused)
{
    uint32_t counts[16] = {0};
    return unused + count_into(counts);
}

/* The table takes a mask between two look-ups. */
APART uint64_t changing(long unused)
{
    static uint32_t built[256] = {X256};
    uint64_t sum = unused;
    EACH(at, 64) {
        sum = sum * 31 + built[key[at] | 1] + built[key[at] & 254];
        if (at >= 32)
            EACH(changed, 200) ((volatile uint32_t *)built)[changed + 50] = sum + changed;
    }
    return sum;
}

static volatile uint8_t *trap;
static uint32_t watched[256] = {X256};

static void mask_table(int number)
{
    EACH(at, 250) ((volatile uint32_t *)watched)[at + 6] = key[at % 64] + number;
    mprotect((void *)trap, PAGE, PROT_READ);
}

APART uint64_t read_across(volatile uint8_t *bytes)
{
    uint64_t sum = 0;
    EACH(at, 64) sum = sum * 31 + watched[key[at]] + bytes[at];
    return sum;
}

static uint8_t *two_pages(int second_protection)
{
    uint8_t *pages = mmap(0, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fill(pages, 2 * PAGE);
    mprotect(pages + PAGE, PAGE, second_protection);
    return pages + PAGE;
}

/* So it does here, in a signal handler. */
APART uint64_t interrupted(long unused)
{
    trap = two_pages(PROT_NONE);
    signal(SIGSEGV, mask_table);
    return unused + read_across(trap - 32);
}

static volatile uint64_t ticks;

static void tick(int number)
{
    ticks += look_up(words) + number;
}

/* Signals arrive in the middle of scans, and their handler scans too. */
APART uint64_t with_signals(long rounds)
{
    uint64_t sum = 0;
    signal(SIGALRM, tick);
    raise(SIGALRM);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, rounds ? 5000 : 0}, {0, rounds ? 5000 : 0}}, 0);
    EACH(round, 1 + rounds) sum = sum * 31 + shuffle(0) + look_up(words);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, 0);
    return sum;
}

APART uint64_t scaled(const uint32_t *table, uint64_t index)
{
    return table[index];
}

/* Nothing in the code bounds the index. */
APART uint64_t unbounded(long length)
{
    static uint32_t table[4096];
    uint64_t (*volatile through_pointer)(const uint32_t *, uint64_t) = scaled;
    uint64_t sum = 0;
    fill(table, sizeof table);
    EACH(at, 64) sum = sum * 31 + through_pointer(table, key[at] * length >> 8);
    return sum;
}

/* The code allows 256 elements, the key reaches 16, and `room` follow before a page that cannot be read. */
APART uint64_t short_table(long room)
{
    uint8_t kept[64];
    memcpy(kept, key, sizeof key);
    EACH(at, 64) key[at] &= 15;
    uint64_t sum = look_up((uint32_t *)two_pages(PROT_NONE) - room);
    memcpy(key, kept, sizeof key);
    return sum;
}

/* The same for stores: the key reaches 8 of 16 elements, and the next page is read-only. */
APART uint64_t short_counts(long room)
{
    uint8_t kept[64];
    memcpy(kept, key, sizeof key);
    EACH(at, 64) key[at] &= 7;
    uint64_t sum = count_into((uint32_t *)two_pages(PROT_READ) - room);
    memcpy(key, kept, sizeof key);
    return sum;
}

static uint32_t shared_counts[16];

static void *count_in_last(void *rounds)
{
    EACH(round, (uintptr_t)rounds) ((volatile uint32_t *)shared_counts)[15]++;
    return 0;
}

APART void count_in_others(void)
{
    EACH(at, 64) shared_counts[key[at] * 15 >> 8]++;
    EACH(at, 64) shared_counts[key[at] & 14]++;
}

/* A scanned store would lose what the other thread counts. */
APART uint64_t beside_a_thread(long rounds)
{
    pthread_t thread;
    uint64_t sum = 0;
    if (rounds)
        pthread_create(&thread, 0, count_in_last, (void *)(rounds * 1000));
    EACH(round, 4 + rounds) count_in_others();
    if (rounds)
        pthread_join(thread, 0);
    EACH(at, 16) sum = sum * 31 + shared_counts[at];
    return sum;
}

APART uint64_t too_large(long unused)
{
    static uint32_t table[1 << 16];
    uint64_t sum = unused;
    fill(table, PAGE);
    EACH(at, 63) sum = sum * 31 + table[key[at] << 8 | key[at + 1]];
    return sum;
}

/* With the timing channel closed too, decoys scan with indices that the branch rules out. */
APART uint64_t under_a_branch(long unused)
{
    static uint32_t counts[32];
    uint64_t sum = unused;
    EACH(at, 64) {
        if (key[at] < 128) {
            sum = sum * 31 + scaled(words, key[at] / 4);
            counts[key[at] >> 2] += at;
        }
    }
    EACH(at, 32) sum = sum * 31 + counts[at];
    return sum;
}

int main(int argc, char **argv)
{
#define CASE(name) {#name, name}
    static const struct { const char *name; uint64_t (*run)(long); } cases[] = {
        CASE(constants), CASE(odd_shapes), CASE(anywhere), CASE(shuffle), CASE(count), CASE(changing),
        CASE(interrupted), CASE(unbounded), CASE(short_table), CASE(short_counts), CASE(beside_a_thread),
        CASE(with_signals), CASE(too_large), CASE(under_a_branch),
    };
    if (read(open(argv[1], O_RDONLY), key, sizeof key) != sizeof key)
        return 1;
    for (int word = 2; word < argc; word++) {
        size_t length = strcspn(argv[word], "=");
        EACH(at, sizeof cases / sizeof *cases) {
            if (strncmp(cases[at].name, argv[word], length) || cases[at].name[length])
                continue;
            uint64_t digest = cases[at].run(argv[word][length] ? atol(argv[word] + length + 1) : 0);
            cfx_declassify(&digest, sizeof digest);
            printf("%s %016lx\n", cases[at].name, digest);
        }
    }
    return 0;
}
