/* The frame of a benchmark program, which is run as `PROGRAM TARGET KEYFILE COUNT [TIMEFILE]`.
 *
 * It sets the target up, runs COUNT operations, and prints one line that depends only on the
 * arguments and the key. TIMEFILE, or standard error for `-`, gets the wall-clock and processor
 * nanoseconds of the operations alone. Without it the program's output is the same in every run.
 * With it one more operation comes first, so that the times are those of the steady state.
 *
 * With no arguments it only names its targets, which leaves the library's profile empty.
 *
 * A program's first line, `// cc: FLAGS`, says how to link it.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fputs(#condition " failed\n", stderr), exit(1)))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* The paper's input sizes, in bytes. */
enum { SIGNED_BYTES = 32, HASHED_BYTES = 3200, BASE64_BYTES = 128, GCM_BYTES = 16000, CHACHA_BYTES = 32000 };

struct target {
    const char *name;
    size_t least_key_bytes;
    void (*set_up)(void);
    void (*operate)(void);
    /* For an operation whose output is random: whether the last one's is right. Others call `fold`. */
    int (*check)(void);
};

/* The key file's contents. */
static uint8_t key[4096];
static size_t key_bytes;

/* Public. It starts with the number of the operation, so its first 12 bytes can serve as a nonce. */
static uint8_t message[CHACHA_BYTES];
static uint8_t output[CHACHA_BYTES];
static uint8_t tag[16] __attribute__((unused));

/* The public key of the other side of an X25519 exchange: the base point. */
static const uint8_t x25519_peer[32] = {9};

static uint64_t checksum;

/* Makes the printed line depend on these bytes, whose count is a multiple of 8. */
static void fold(const void *bytes, size_t length)
{
    uint64_t sum = checksum;
    for (size_t at = 0; at < length; at += sizeof(uint64_t)) {
        uint64_t word;
        memcpy(&word, (const uint8_t *)bytes + at, sizeof word);
        sum = ((sum << 23 | sum >> 41) ^ word) * 0x9e3779b97f4a7c15;
    }
    checksum = sum;
}

static void read_key(const char *path)
{
    int file = open(path, O_RDONLY);
    REQUIRE(file >= 0);
    ssize_t length = read(file, key, sizeof key);
    REQUIRE(length >= 0);
    key_bytes = length;
    close(file);
}

static uint64_t nanoseconds(clockid_t clock)
{
    struct timespec now;
    REQUIRE(!clock_gettime(clock, &now));
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

static void write_times(const char *path, uint64_t wall, uint64_t processor)
{
    FILE *file = strcmp(path, "-") ? fopen(path, "w") : stderr;
    REQUIRE(file && fprintf(file, "%" PRIu64 " %" PRIu64 "\n", wall, processor) > 0 && !fflush(file));
}

static int run(const struct target *target, uint64_t count, const char *time_file)
{
    REQUIRE(key_bytes >= target->least_key_bytes);
    for (size_t at = 0; at < sizeof message; at++)
        message[at] = at * 131;
    if (target->set_up)
        target->set_up();
    if (time_file)
        target->operate();
    checksum = 0;

    uint64_t wall = nanoseconds(CLOCK_MONOTONIC), processor = nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
    for (uint64_t done = 0; done < count; done++) {
        memcpy(message, &done, sizeof done);
        target->operate();
    }
    processor = nanoseconds(CLOCK_PROCESS_CPUTIME_ID) - processor;
    wall = nanoseconds(CLOCK_MONOTONIC) - wall;

    if (target->check) {
        REQUIRE(target->check());
        puts("verified");
    } else {
        printf("%016" PRIx64 "\n", checksum);
    }
    if (time_file)
        write_times(time_file, wall, processor);
    return 0;
}

static int run_named(int argc, char **argv, const struct target *targets, size_t target_count)
{
    char *rest = NULL;
    long long count = argc == 4 || argc == 5 ? strtoll(argv[3], &rest, 10) : 0;
    for (size_t at = 0; count > 0 && !*rest && at < target_count; at++) {
        if (!strcmp(argv[1], targets[at].name)) {
            read_key(argv[2]);
            return run(&targets[at], count, argv[4]);
        }
    }
    fputs("usage: PROGRAM TARGET KEYFILE COUNT [TIMEFILE]\ntargets:", stderr);
    for (size_t at = 0; at < target_count; at++)
        fprintf(stderr, " %s", targets[at].name);
    fputc('\n', stderr);
    return argc == 1 ? 0 : 2;
}
