/* Secret lengths and indices, which must not make the heap secret, and secret choices, which must stay so. */
#include <sys/mman.h>
#include <sys/resource.h>

#include "probe.h"

/* Makes the compiler forget where a value came from. */
#define OPAQUE(value) __asm__ volatile("" : "+r"(value))

static void *volatile slots[2];
static volatile uint64_t result;

static size_t secret_length(int number)
{
    return ((volatile unsigned char *)key)[number] * 40;
}

static void allocators(void)
{
    for (int round = 0; round < 64; round++) {
        size_t length = round % 2 ? secret_length(round) : secret_length(round) / 64;
        slots[0] = round % 3 ? malloc(length) : calloc(length, 1);
        slots[1] = malloc(round + 1);
        slots[0] = realloc(slots[0], length + secret_length(63 - round));
        for (volatile int slot = 0; slot < 2; slot++) {
            PUBLIC(&slots[slot]);
            for (int header = 1; header <= 8; header++)
                PUBLIC((char *)slots[slot] - header);
        }
        free(slots[round % 2]);
    }
}

static struct { char *volatile next; } pool;

static __attribute__((noinline)) void *take(size_t length)
{
    char *start = pool.next;
    pool.next = start + length;
    return start;
}

static void pools_and_hash_tables(void)
{
    pool.next = calloc(1, 1 << 16);
    take(secret_length(0));
    PUBLIC(&pool.next);
    __asm__ volatile("add %1, %0" : "+m"(pool.next) : "r"(secret_length(1)) : "cc");
    PUBLIC(&pool.next);

    static long *volatile buckets[256];
    for (int bucket = 0; bucket < 256; bucket++)
        buckets[bucket] = take(8);
    slots[0] = buckets[key[0]];
    PUBLIC(&slots[0]);
    result = *(long *)slots[0];
    PUBLIC(&result);
}

/* The analyzer needs a descriptor to learn which memory is writable. */
static void out_of_descriptors(void)
{
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){16, 16}) == 0);
    while (dup(2) >= 0)
        ;
    pool.next = mmap(NULL, 1 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    result = *((char *)take(secret_length(0)) + secret_length(1));
    SECRET(&result);
}

static __attribute__((noinline)) char *entry(char *table, size_t index)
{
    return table + 2 * index;
}

static void look_ups(void)
{
    volatile char *found = entry(calloc(1, 512), key[0]);
    result = found[0];
    SECRET(&result);
    result = found[1];
    SECRET(&result);

    char *alphabet = strdup("abcdefghijklmnopqrstuvwxyz");
    result = strchr(alphabet, key[0]) - alphabet;
    SECRET(&result);
    result = (int)(strchr(alphabet, key[0]) - alphabet);
    SECRET(&result);

    /* Constant tables are no buffers, so pointers into them stay secret even in memory. */
    static const char *const words[] = {"even", "odd"};
    slots[0] = (void *)words[key[0] & 1];
    SECRET(&slots[0]);
    slots[1] = entry((char *)words[0], key[0] & 1);
    SECRET(&slots[1]);
}

static void swaps(void)
{
    long *cells = calloc(2, sizeof *cells);
    for (int bit = 0; bit < 8; bit++) {
        uintptr_t a = (uintptr_t)cells, b = (uintptr_t)(cells + 1), mask = -(uintptr_t)(key[0] >> bit & 1);
        OPAQUE(a);
        OPAQUE(b);
        OPAQUE(mask);
        uintptr_t chosen[4] = {a ^ ((a ^ b) & mask), (a & ~mask) | (b & mask), a + ((b - a) & mask), a};
        __asm__("test %1, %1; cmovnz %2, %0" : "+r"(chosen[3]) : "r"(mask), "r"(b) : "cc");
        for (int way = 0; way < 4; way++) {
            slots[0] = (void *)chosen[way];
            SECRET(&slots[0]);
            result = *(long *)slots[0];
            SECRET(&result);
        }
    }
}

/* Each has only a part of an allocator's guard. */
static void other_arithmetic(void)
{
    uint64_t value = key[0];
    __asm__ volatile("add $23, %0; and $-16, %0" : "+r"(value) : : "cc");
    result = value;
    SECRET(&result);
    __asm__ volatile("test %0, %0; js 1f; 1: cmp %1, %0; ja 2f; 2:" : "+r"(value) : "r"(1000L) : "cc");
    result = value;
    SECRET(&result);
    result = value + 0x12345;
    SECRET(&result);
}

#define PUBLIC_RESULT(value) do { result = (value); PUBLIC(&result); } while (0)

/* The string functions read whole vectors, and so the secrets on both sides of a public string. */
static void strings(void)
{
    static _Alignas(4096) char page[8192], other[400];
    for (int start = 4096 - 40; start < 4096 + 8; start += 3) {
        for (int length = 1; length < 300; length += 1 + length / 8) {
            char *volatile text = page + start;
            memset(page, 'x', sizeof page);
            cfx_classify(page, sizeof page);
            memset(text, 'a', length);
            text[length - 1] = '/';
            text[length] = 0;
            memcpy(other, text, length + 1);
            PUBLIC_RESULT(strlen(text));
            PUBLIC_RESULT(strnlen(text, 1000));
            PUBLIC_RESULT(strcmp(text, other));
            PUBLIC_RESULT(strchr(text, '/') - text);
            PUBLIC_RESULT(strrchr(text, '/') - text);
            PUBLIC_RESULT((char *)memchr(text, '/', 1000) - text);
            cfx_classify(text + length, 1);
            result = strlen(text);
            SECRET(&result);
        }
    }
}

int main(int argc, char **argv)
{
    read_key();
    CASE(allocators);
    CASE(pools_and_hash_tables);
    CASE(out_of_descriptors);
    CASE(look_ups);
    CASE(swaps);
    CASE(other_arithmetic);
    CASE(strings);
    return 2;
}
