// build: cc -O2 -pthread -mcx16
// build: cc -O0 -pthread -mcx16 -static
// build: musl-gcc -O2 -pthread -mcx16
// Correct C that races with plain instructions, on words that are masked when the threads start.
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { WORDS = 4096, ROUNDS = 40, SLICE = 37, ODD = 0x01010101 };

static struct {
    atomic_ulong added[WORDS];
    atomic_uint stored[WORDS];
    atomic_uchar bytes[WORDS];
    unsigned __int128 pairs[WORDS];
    char slices[2 * SLICE];
    atomic_int ready;
} shared;
static atomic_long wrong;

static void start_together(void)
{
    shared.ready++;
    for (int spins = 0; shared.ready < 2; spins++)
        if (spins > 10000)
            usleep(50);
}

/* Both threads walk the words at the same pace, each reading what the other is writing. */
static void *race(void *argument)
{
    long self = (long)argument, bad = 0;
    char pattern[SLICE];
    void *(*volatile copy)(void *, const void *, size_t) = memcpy;
    start_together();
    for (int index = 0; index < WORDS; index++) {
        for (int ahead = index; ahead < index + 8 && ahead < WORDS; ahead++) {
            bad += atomic_load_explicit(&shared.added[ahead], memory_order_acquire) > 2;
            bad += atomic_load_explicit(&shared.stored[ahead], memory_order_acquire) % ODD != 0;
            bad += atomic_load_explicit(&shared.bytes[ahead], memory_order_relaxed) > 2;
        }
        shared.added[index]++;
        atomic_store_explicit(&shared.stored[index], ODD * (self + 1), memory_order_release);
        if (index % 2 == self)
            atomic_store_explicit(&shared.bytes[index], self + 1, memory_order_relaxed);
        unsigned __int128 seen = 0, found;
        while ((found = __sync_val_compare_and_swap(&shared.pairs[index], seen, seen + 1)) != seen) {
            bad += found > 2;
            seen = found;
        }
        memset(pattern, index, SLICE);
        copy(shared.slices + self * SLICE, pattern, SLICE);
        bad += memcmp(shared.slices + self * SLICE, pattern, SLICE) != 0;
    }
    wrong += bad;
    return NULL;
}

static void *watch(void *progress)
{
    for (unsigned seen = 0; seen != 255u * ODD;) {
        seen = atomic_load_explicit((atomic_uint *)progress, memory_order_acquire);
        wrong += seen % ODD != 0;
    }
    return NULL;
}

/* The word is in this function's frame, and the function has no atomic instruction. */
__attribute__((noinline)) static void publish_from_the_stack(void)
{
    atomic_uint progress = 0;
    pthread_t watcher;
    pthread_create(&watcher, NULL, watch, &progress);
    for (unsigned turn = 0; turn < 4000000; turn++)
        atomic_store_explicit(&progress, turn % 255 * ODD, memory_order_release);
    atomic_store_explicit(&progress, 255u * ODD, memory_order_release);
    pthread_join(watcher, NULL);
}

int main(void)
{
    publish_from_the_stack();
    int zeros = open("/dev/zero", O_RDONLY);
    for (int round = 0; round < ROUNDS; round++) {
        /* What is read is masked. */
        wrong += read(zeros, &shared, sizeof shared) != sizeof shared;
        pthread_t other;
        pthread_create(&other, NULL, race, (void *)1);
        race(0);
        pthread_join(other, NULL);
        for (int index = 0; index < WORDS; index++)
            wrong += shared.added[index] != 2 || shared.pairs[index] != 2 || shared.bytes[index] != index % 2 + 1;
    }
    printf("wrong %ld\n", (long)wrong);
}
