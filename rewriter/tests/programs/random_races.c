// build: cc -O2 -pthread -mcx16
// build: cc -O2 -pthread -mcx16 -DPROCESSES
// build: musl-gcc -O1 -pthread -mcx16 -static
// Random race-free programs. In each epoch the threads get slices of one buffer, and store secret and public bytes
// there in every width. Beside that they race on atomics, pass secrets through a lock-free queue and on a stack,
// take signals, change mappings and fork. `EPOCHS` and `SEED` in the environment make other programs.
#include "../../../include/cfx.h"
#include "show.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/time.h>

enum { THREADS = 3, SIZE = 24 * PAGE, STEPS = 4000, QUEUE = 64, LONGEST = 96 };
static const uint64_t EACH_BYTE = 0x0101010101010101;

#define APART_PAGE __attribute__((aligned(PAGE)))
/* `expected` gets the same stores as `buffer`, from a copy of the key that is public. */
static unsigned char buffer[SIZE] APART_PAGE, expected[SIZE] APART_PAGE;
static unsigned char key[256 + LONGEST] APART_PAGE, known[sizeof key] APART_PAGE;
static struct {
    volatile unsigned char neighbour[THREADS];
    atomic_uchar small;
    atomic_uint word;
    unsigned char misaligned[12];
    /* All its bytes are equal. */
    atomic_ulong flat;
    unsigned __int128 pair;
} APART_PAGE raced;
static struct {
    atomic_ulong head, tail, entries[QUEUE];
} APART_PAGE queue;
static struct {
    atomic_long wrong, additions;
    pthread_barrier_t barrier;
} APART_PAGE totals;
static atomic_ulong *on_a_stack;
static long epochs, seed;
static __thread volatile unsigned char signalled;

static uint64_t draw(uint64_t *state)
{
    uint64_t mixed = *state += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 31) * 0xd6e8feb86659fd93;
    return mixed ^ mixed >> 29;
}

static int is_torn(uint64_t flat)
{
    return flat != (flat & 0xff) * EACH_BYTE;
}

static void copy(unsigned char *to, const unsigned char *from, size_t length)
{
    switch (length) {
#define FIXED(n) case n: __builtin_memcpy(to, from, n); break;
    FIXED(1) FIXED(2) FIXED(4) FIXED(8) FIXED(16) FIXED(32)
    default:
        if (length % 3 == 0)
            __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
        else
            memmove(to, from, length);
    }
}

/* Slices are so long, and dealt out in turn. */
static int use_slice(uint64_t *random, long self, long slice)
{
    long start = (draw(random) % (SIZE / slice / THREADS) * THREADS + self) * slice;
    long length = draw(random) % 2 ? 1 << draw(random) % 6 : 1 + draw(random) % LONGEST;
    length = length < slice ? length : slice;
    long room = slice - length, where = draw(random) % 3;
    long at = start + (where == 0 ? 0 : where == 1 ? room : draw(random) % (room + 1)), from = draw(random) % 256;
    int differs = memcmp(buffer + at, expected + at, length) != 0;
    if (draw(random) % 4 == 0) {
        buffer[at] += key[from], expected[at] += known[from];
    } else {
        copy(buffer + at, (draw(random) % 3 ? key : known) + from, length);
        copy(expected + at, known + from, length);
    }
    return differs;
}

/* Returns whether it saw something impossible. */
static int race(uint64_t *random, long self, long *added)
{
    unsigned char at = draw(random), byte = (at % 2 ? key : known)[at];
    /* One, and as secret as `byte`. */
    unsigned one = byte - known[at] + 1;
    raced.neighbour[self] = byte;
    raced.small += one, raced.word += one, ++*added;
    __asm__ volatile("lock addl %1, %0" : "+m"(*(uint32_t *)(raced.misaligned + 6)) : "r"(one));
    for (unsigned __int128 seen = 0, found; (found = __sync_val_compare_and_swap(&raced.pair, seen, seen + one)) != seen;)
        seen = found;
    int is_wrong = is_torn(atomic_load_explicit(&raced.flat, memory_order_relaxed));
    atomic_store_explicit(&raced.flat, byte * EACH_BYTE, memory_order_relaxed);
    is_wrong |= is_torn(atomic_exchange(on_a_stack, byte * EACH_BYTE));

    uint64_t head = atomic_load_explicit(&queue.head, memory_order_acquire);
    uint64_t tail = atomic_load_explicit(&queue.tail, memory_order_acquire);
    if (self == 0 && head - tail < QUEUE) {
        atomic_store_explicit(&queue.entries[head % QUEUE], key[head % 256] * EACH_BYTE, memory_order_relaxed);
        atomic_store_explicit(&queue.head, head + 1, memory_order_release);
    } else if (self == 1 && head != tail) {
        is_wrong |= queue.entries[tail % QUEUE] != known[tail % 256] * EACH_BYTE;
        atomic_store_explicit(&queue.tail, tail + 1, memory_order_release);
    }
    return is_wrong | (raced.neighbour[self] != byte);
}

static int disturb(uint64_t *random)
{
    int status = 0;
    if (draw(random) % 4 == 0) {
        pid_t child = MUST(fork());
        if (child == 0)
            _exit(is_torn(raced.flat) || is_torn(*on_a_stack));
        while (waitpid(child, &status, 0) < 0) {}
        return status != 0;
    }
    unsigned char *pages = anonymous(4 * PAGE, READ_WRITE, MAP_PRIVATE);
    for (int page = 0; page < 4; page++)
        memcpy(pages + page * PAGE, key, 256);
    MUST(mprotect(pages, PAGE, PROT_READ)), MUST(madvise(pages + PAGE, PAGE, MADV_DONTNEED));
    MUST(mprotect(pages, PAGE, READ_WRITE)), MUST(mprotect(buffer, SIZE, READ_WRITE));
    pages = (void *)MUST(mremap(pages, 4 * PAGE, 64 * PAGE, MREMAP_MAYMOVE));
    status = memcmp(pages, known, 256) != 0 || pages[PAGE] != 0 || memcmp(pages + 3 * PAGE, known, 256) != 0;
    return status | MUST(munmap(pages, 64 * PAGE));
}

static void *run(void *argument)
{
    long self = (long)argument, bad = 0, added = 0;
    uint64_t common = seed, own = seed * 1000 + self + 1;
    volatile unsigned char work[64] = {0};
    for (long epoch = 0; epoch < epochs; epoch++) {
        long slice = (long[]){1, 3, 8, 37, 1001, PAGE - 3, 2 * PAGE - 5}[draw(&common) % 7];
        /* With work of their own in between, threads stay in parallel. Without it they come to take turns. */
        long between = (long[]){0, 0, 0, 200, 30000}[draw(&common) % 5], rarity = 1 << draw(&common) % 4;
        for (long step = 0; step < STEPS / (1 + between / 400); step++) {
            bad += use_slice(&own, self, slice);
            bad += draw(&own) % rarity == 0 && race(&own, self, &added);
            bad += draw(&own) % (between > 1000 ? 50 : 4000) == 0 && disturb(&own);
            for (long round = 0; round < between; round++)
                work[round % 64] += key[round % 256];
        }
        pthread_barrier_wait(&totals.barrier);
    }
    totals.wrong += bad, totals.additions += added;
    return NULL;
}

static void on_alarm(int number)
{
    signalled += key[number];
}

#ifdef PROCESSES
#define SHARE(it) MUST(mmap(&it, sizeof it, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0))

static void run_all(void)
{
    pthread_barrierattr_t sharing;
    SHARE(buffer), SHARE(expected), SHARE(raced), SHARE(queue), SHARE(totals);
    pthread_barrierattr_init(&sharing), pthread_barrierattr_setpshared(&sharing, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&totals.barrier, &sharing, THREADS);
    for (long process = 1; process < THREADS; process++)
        if (MUST(fork()) == 0)
            run((void *)process), _exit(0);
    run(0);
    while (wait(NULL) > 0) {}
}
#else
static void run_all(void)
{
    pthread_t others[THREADS];
    pthread_barrier_init(&totals.barrier, NULL, THREADS);
    for (long thread = 1; thread < THREADS; thread++)
        pthread_create(others + thread, NULL, run, (void *)thread);
    run(0);
    for (long thread = 1; thread < THREADS; thread++)
        pthread_join(others[thread], NULL);
}
#endif

static long setting(const char *name, long usual)
{
    return getenv(name) ? atol(getenv(name)) : usual;
}

int main(void)
{
    atomic_ulong local = 0;
    epochs = setting("EPOCHS", 30), seed = setting("SEED", 1), on_a_stack = &local;
    uint64_t random = seed;
    for (size_t at = 0; at < sizeof key; at++)
        key[at] = known[at] = draw(&random);
    cfx_classify(key, sizeof key);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 3000}, {0, 3000}}, NULL);
    run_all();

    long wrong = totals.wrong, additions = totals.additions;
    uint32_t misaligned;
    memcpy(&misaligned, raced.misaligned + 6, sizeof misaligned);
    wrong += memcmp(buffer, expected, SIZE) != 0;
    wrong += raced.small != (unsigned char)additions || raced.word != (uint32_t)additions;
    wrong += misaligned != (uint32_t)additions || raced.pair != (uint64_t)additions;
    SAY("wrong %ld in %ld rounds of races\n", wrong, additions);
    return wrong != 0;
}
