// build: cc -O2 -pthread
// build: cc -O2 -pthread -DPROCESSES
// Correct C in which threads, or processes, race on granules whose masks keep changing.
#include "../../../include/cfx.h"
#include "show.h"
#include <pthread.h>
#include <stdatomic.h>

enum { ROUNDS = 400000 };

static struct {
    atomic_flag lock;
    unsigned char guarded;
    volatile unsigned char own[2];
    atomic_uint choice;
    long uses;
    atomic_int ball, wrong;
} *shared;
static unsigned char key[64] = "a key with bytes of many values: \x81\xc7\xf0";

static void *race(void *argument)
{
    long self = (long)argument, wrong = 0;
    /* Neither makes a call while it waits for the other. */
    for (int stroke = self; stroke < 40; stroke += 2) {
        while (shared->ball != stroke) {}
        shared->ball = stroke + 1;
    }
    for (long round = 0; round < ROUNDS; round++) {
        unsigned char byte = self ? round : key[round % 64];
        shared->own[self] = byte;
        atomic_store_explicit(&shared->choice, key[round % 64] & 3, memory_order_release);
        wrong += atomic_load_explicit(&shared->choice, memory_order_acquire) > 3;
        while (atomic_flag_test_and_set(&shared->lock)) {}
        shared->guarded += key[round % 64], shared->uses++;
        atomic_flag_clear(&shared->lock);
        wrong += shared->own[self] != byte;
    }
    shared->wrong += wrong;
    return NULL;
}

int main(void)
{
    shared = anonymous(PAGE, READ_WRITE, MAP_SHARED);
    cfx_classify(key, sizeof key);
#ifdef PROCESSES
    if (MUST(fork()) == 0)
        race((void *)1), _exit(0);
    race(0), wait(NULL);
#else
    pthread_t other;
    pthread_create(&other, NULL, race, (void *)1);
    race(0), pthread_join(other, NULL);
#endif
    SAY("wrong %d, uses %ld, sum %d\n", shared->wrong, shared->uses, shared->guarded);
}
