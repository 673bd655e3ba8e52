// cc: -pthread
/* accessors KEY_FILE [string]: once it has had a thread, stores the key through small functions that look like
 * copy routines. `string` adds a path with `rep movs`.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#define APART __attribute__((noipa)) static

static uint64_t key[4];
static _Alignas(16) uint64_t places[4][4];

APART void copies_a_global(uint64_t *place)
{
    *place = key[0];
}

/* The function before it loads the register that holds its argument. */
void stores_its_argument(uint64_t *place, uint64_t value);
/* One path to its store has a load, and the other does not. */
void stores_either(uint64_t *place, uint64_t value, const uint64_t *source);
__asm__(".text; mov (%rdi), %rsi; ret\n"
        "stores_its_argument: mov %rsi, (%rdi); ret\n"
        "stores_either: test %rdx, %rdx; jz 1f; mov (%rdx), %rsi; 1: mov %rsi, (%rdi); ret");

APART void copies_a_string(uint64_t *place, const uint64_t *source, long count)
{
    __asm__ volatile("rep movsq" : "+D"(place), "+S"(source), "+c"(count) : : "memory");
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
    for (int round = 0; round < 200; round++) {
        copies_a_global(places[0]);
        stores_its_argument(places[1], key[round % 2] * 3);
        stores_either(places[2], key[round % 2] * 5, NULL);
        if (argc > 2)
            copies_a_string(places[3], key, 4);
    }
    puts("done");
}
