// cc: -pthread
/* leftovers KEY_FILE [stale]: in a process with a thread, builds and copies structures whose padding is never
 * initialized. With `stale`, the key has been on the stack before.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#define APART __attribute__((noipa)) static

struct record {
    unsigned is_set : 1;
    uint64_t count;
};

static uint64_t key[2];
_Alignas(16) struct record kept;

APART void fill_stack(const uint64_t *words)
{
    volatile uint64_t slots[32];
    for (int index = 0; index < 32; index++)
        slots[index] = words[index % 2];
    (void)slots;
}

APART void wipe_stack(void)
{
    volatile uint64_t slots[32];
    for (int index = 0; index < 32; index++)
        slots[index] = 0;
    (void)slots;
}

APART void initialize(struct record *record)
{
    record->is_set = 0;
    record->count = 7;
}

APART void use_records(void)
{
    struct record records[8];
    for (int round = 0; round < 2000; round++) {
        initialize(&records[2]);
        kept = records[2];
    }
}

static void *nothing(void *unused)
{
    return unused;
}

int main(int argc, char **argv)
{
    pthread_t thread;
    if (read(open(argv[1], O_RDONLY), key, sizeof key) != sizeof key ||
        pthread_create(&thread, NULL, nothing, NULL) || pthread_join(thread, NULL))
        return 3;
    fill_stack(key);
    fill_stack(key);
    if (argc == 2)
        wipe_stack();
    use_records();
    puts("done");
}
