/* mixer KEY_FILE [ACTION [OPERAND]]: prints a digest of the key (`-` is standard input), and does
 * one of the things that make a command hard to run twice or to compare.
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static volatile uint64_t digest, scratch;

static void absorb(int descriptor)
{
    uint64_t word = 0;
    while (read(descriptor, &word, sizeof word) > 0) {
        digest ^= word;
        digest ^= word;
        digest = digest * 31 + word;
    }
}

/* A separate path with stores of its own, which an analysis that did not take it cannot know. */
__attribute__((noinline)) static void stir(void)
{
    for (int round = 0; round < 100; round++)
        scratch = digest * (round % 2 + 2);
}

static int create(const char *path, uint64_t contents)
{
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
    return write(file, &contents, sizeof contents) != sizeof contents;
}

static int absorb_through_socket(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    int server = socket(AF_UNIX, SOCK_STREAM, 0), client = socket(AF_UNIX, SOCK_STREAM, 0);
    if (bind(server, (void *)&address, sizeof address) || listen(server, 1) ||
        connect(client, (void *)&address, sizeof address) ||
        write(client, &address, sizeof address) < 0 || close(client))
        return -1;
    absorb(accept(server, NULL, NULL));
    return 0;
}

/* Differs between the original and the hardened program, which lives in the low terabyte. */
static uint64_t is_loaded_low(void)
{
    return (uintptr_t)&digest >> 40 == 0;
}

int main(int argc, char **argv)
{
    const char *action = argc > 2 ? argv[2] : "";
    int key = strcmp(argv[1], "-") ? open(argv[1], O_RDONLY) : 0;
    if (key < 0) {
        perror(argv[1]);
        return 3;
    }
    absorb(key);

    if (!strcmp(action, "input"))
        absorb(0);
    if (!strcmp(action, "stir"))
        stir();
    if (!strcmp(action, "create"))
        return create(argv[3], digest);
    if (!strcmp(action, "create-layout"))
        return create(argv[3], is_loaded_low());
    if (!strcmp(action, "print-layout"))
        digest += is_loaded_low();
    if (!strcmp(action, "balk") && is_loaded_low() && getenv("DYNAMORIO_OPTIONS"))
        return 4;
    if (!strcmp(action, "random"))
        absorb(open("/proc/sys/kernel/random/uuid", O_RDONLY));
    if (!strcmp(action, "socket") && absorb_through_socket(argv[3]))
        return 4;
    if (!strcmp(action, "spawn") && system(argv[3]))
        return 4;

    uint64_t result = digest;
    return write(1, &result, sizeof result) != sizeof result;
}
