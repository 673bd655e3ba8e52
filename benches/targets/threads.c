// cc: -lsodium -pthread
/* threads KEY apart THREADS BYTES    Each thread encrypts and hashes so many bytes in a buffer of its own.
 * threads KEY idle 1 BYTES           The same beside a thread that sleeps.
 * threads KEY handed SIZE BYTES      One thread encrypts into buffers of that size, and another hashes them.
 *
 * With `-` after these, standard error gets the processor nanoseconds of the work. */
#include <fcntl.h>
#include <pthread.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OWN_SIZE = 16 << 10, SLOTS = 4, MOST_THREADS = 64, DIGEST = crypto_hash_sha512_BYTES };

static unsigned char key[crypto_stream_chacha20_KEYBYTES];
static long total, size;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t has_changed;
    long filled, emptied;
    unsigned char *slots[SLOTS];
} ring = {.lock = PTHREAD_MUTEX_INITIALIZER, .has_changed = PTHREAD_COND_INITIALIZER};

static void fill(unsigned char *buffer, long length, long number)
{
    crypto_stream_chacha20_xor(buffer, buffer, length, (unsigned char *)&number, key);
}

static void *finish(crypto_hash_sha512_state *state)
{
    unsigned char *digest = malloc(DIGEST);
    crypto_hash_sha512_final(state, digest);
    return digest;
}

static void *work_alone(void *unused)
{
    unsigned char *buffer = calloc(OWN_SIZE, 1);
    crypto_hash_sha512_state state;
    (void)unused;
    crypto_hash_sha512_init(&state);
    for (long number = 0; number < total / OWN_SIZE; number++) {
        fill(buffer, OWN_SIZE, number);
        crypto_hash_sha512_update(&state, buffer, OWN_SIZE);
    }
    return finish(&state);
}

static void *sleep_for_good(void *unused)
{
    for (;;)
        pause();
    return unused;
}

static void await(const long *count, long least)
{
    pthread_mutex_lock(&ring.lock);
    while (*count < least)
        pthread_cond_wait(&ring.has_changed, &ring.lock);
    pthread_mutex_unlock(&ring.lock);
}

static void announce(long *count)
{
    pthread_mutex_lock(&ring.lock);
    ++*count;
    pthread_mutex_unlock(&ring.lock);
    pthread_cond_signal(&ring.has_changed);
}

static void *produce(void *unused)
{
    for (long number = 0; number < total / size; number++) {
        await(&ring.emptied, number - SLOTS + 1);
        fill(ring.slots[number % SLOTS], size, number);
        announce(&ring.filled);
    }
    return unused;
}

static void *consume(void)
{
    crypto_hash_sha512_state state;
    crypto_hash_sha512_init(&state);
    for (long number = 0; number < total / size; number++) {
        await(&ring.filled, number + 1);
        crypto_hash_sha512_update(&state, ring.slots[number % SLOTS], size);
        announce(&ring.emptied);
    }
    return finish(&state);
}

static void print(const unsigned char *digest)
{
    char text[2 * DIGEST + 1];
    puts(sodium_bin2hex(text, sizeof text, digest, DIGEST));
}

static clock_t started;

static void print_time(void)
{
    fprintf(stderr, "%.0f\n", (clock() - started) * 1e9 / CLOCKS_PER_SEC);
}

int main(int count, char **arguments)
{
    pthread_t others[MOST_THREADS];
    if (count < 5 || sodium_init() < 0 || read(open(arguments[1], O_RDONLY), key, sizeof key) != sizeof key)
        return 2;
    size = atol(arguments[3]), total = atol(arguments[4]);
    if (count > 5)
        started = clock(), atexit(print_time);
    if (strcmp(arguments[2], "handed") == 0) {
        for (int slot = 0; slot < SLOTS; slot++)
            ring.slots[slot] = calloc(size, 1);
        pthread_create(others, NULL, produce, NULL);
        print(consume());
        return pthread_join(others[0], NULL);
    }
    if (size > MOST_THREADS)
        return 2;
    if (strcmp(arguments[2], "idle") == 0)
        pthread_create(others, NULL, sleep_for_good, NULL);
    for (long thread = 1; thread < size; thread++)
        pthread_create(others + thread, NULL, work_alone, NULL);
    print(work_alone(NULL));
    for (long thread = 1; thread < size; thread++) {
        void *digest;
        pthread_join(others[thread], &digest);
        print(digest);
    }
}
