/* observer GUESS_FILE LADDER [ARG]...: runs the ladder as its child, and writes its guess of the key.
 *
 * It has what an SEV-SNP host has: a deterministic, keyed image of one 16-byte block of memory at
 * each step. It can tell whether the block repeats, and nothing about what the block holds.
 */
#include <err.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { KEY_BYTES = 32, BLOCK_BYTES = 16 };

struct ciphertext {
    uint8_t bytes[BLOCK_BYTES];
};

static uint8_t memory_key[crypto_generichash_KEYBYTES];
static pid_t ladder;
static int step_socket;

static void start(char **command)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) || (ladder = fork()) < 0)
        err(1, "cannot start the ladder");
    if (ladder == 0) {
        char number[16];
        snprintf(number, sizeof number, "%d", ends[1]);
        setenv("LADDER_STEP_FD", number, 1);
        close(ends[0]);
        execv(command[0], command);
        err(1, "cannot run %s", command[0]);
    }
    close(ends[1]);
    step_socket = ends[0];
}

/* The only place where memory is read: what leaves it is the stand-in for ciphertext. */
static struct ciphertext encrypted_block(uint64_t address)
{
    char path[32];
    uint8_t block[BLOCK_BYTES];
    struct ciphertext seen;
    snprintf(path, sizeof path, "/proc/%d/mem", (int)ladder);
    int memory = open(path, O_RDONLY);
    if (memory < 0 || pread(memory, block, sizeof block, (off_t)address) != sizeof block)
        err(1, "cannot read %s", path);
    close(memory);
    crypto_generichash(seen.bytes, sizeof seen, block, sizeof block, memory_key, sizeof memory_key);
    return seen;
}

static struct ciphertext observe_step(void)
{
    uint64_t address;
    if (recv(step_socket, &address, sizeof address, MSG_WAITALL) != sizeof address)
        errx(1, "the ladder stopped early");
    struct ciphertext seen = encrypted_block(address);
    if (write(step_socket, "", 1) != 1)
        err(1, "cannot resume the ladder");
    return seen;
}

int main(int argc, char **argv)
{
    if (argc < 3 || sodium_init() < 0)
        errx(2, "usage: observer GUESS_FILE LADDER [ARG]...");
    crypto_generichash_keygen(memory_key);
    start(argv + 2);

    uint8_t guess[KEY_BYTES] = {0};
    for (int index = 0; index < 8 * KEY_BYTES; index++) {
        struct ciphertext before = observe_step();
        struct ciphertext after = observe_step();
        int swapped = memcmp(&before, &after, sizeof before) != 0;
        guess[index / 8] |= swapped << (7 - index % 8);
    }

    int status;
    if (waitpid(ladder, &status, 0) < 0 || status != 0)
        errx(1, "the ladder failed");
    FILE *file = fopen(argv[1], "wb");
    if (!file || fwrite(guess, sizeof guess, 1, file) != 1 || fclose(file))
        err(1, "cannot write %s", argv[1]);
    return 0;
}
