// cc: -fno-omit-frame-pointer -fno-optimize-sibling-calls -pthread
// Reads a key, and deep inside the C library does what its second argument says.
#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define APART __attribute__((noipa))

static const char *action;
static volatile char key[64], idle[8];

APART static void fault(volatile int *nowhere) { *nowhere = 1; }

APART static void on_fault(int signal)
{
    (void)signal;
    abort();
}

APART static void *rest(void *unused)
{
    pause();
    return unused;
}

/* No analysed run masks `idle`, so a store there takes a rare path. */
APART static long stir(long depth)
{
    idle[depth] = 1;
    return depth == 0 ? getppid() : stir(depth - 1) * idle[depth] + depth;
}

APART static int compare(const void *one, const void *other)
{
    if (!strcmp(action, "handle"))
        signal(SIGSEGV, on_fault);
    if (!strcmp(action, "fault") || !strcmp(action, "handle"))
        fault(NULL);
    if (!strcmp(action, "wait")) {
        pthread_create(&(pthread_t){0}, NULL, rest, NULL);
        close(creat("waiting", 0600));
        sleep(600);
    }
    for (size_t at = 0; !strcmp(action, "stir") && at < sizeof idle; at++)
        idle[at] = key[at];
    stir(2);
    return *(const char *)one - *(const char *)other;
}

APART static void search(void)
{
    char pair[] = {key[0] ^ key[1], key[2] + key[3]};
    lfind(pair, pair + 1, &(size_t){1}, 1, compare);
}

/* Only a frame pointer leads to its caller, and only in a live process can that be unmasked. */
APART static void search_from_a_frame_of_any_size(void)
{
    char copy[strlen(action) + 1];
    action = strcpy(copy, action);
    search();
}

int main(int count, char **arguments)
{
    action = arguments[count - 1];
    if (read(open(arguments[1], O_RDONLY), (void *)key, sizeof key) < 0)
        return 1;
    if (!strcmp(action, "wait") || !strcmp(action, "stir"))
        search_from_a_frame_of_any_size();
    else
        search();
}
