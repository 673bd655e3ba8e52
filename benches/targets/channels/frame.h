/* The frame of a program whose branches or addresses depend on a secret.
 *
 *   PROGRAM secrets TARGET SEED COUNT   writes COUNT secrets to standard output, the target's rare cases among them
 *   PROGRAM run TARGET FILE...          one operation for each secret in FILE, then a digest of the results;
 *                                       further pairs of TARGET and FILE may follow
 *   PROGRAM time TARGET FILE PASSES     the same, PASSES times, then the processor nanoseconds on standard error
 *   PROGRAM cycles TARGET FILE          the same, after a line with the cycles of each operation
 *   PROGRAM check                       compares each target with known answers
 *
 * TARGET is NAME, or NAME:SIZE for one that has a size. Any bytes make a valid secret. `run` calls
 * getppid before and after its operations, which tells a tracer where they are.
 *
 * A program's first line, `// cc: FLAGS`, says how to link it.
 */
#include "../../../include/cfx.h"
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fputs(#condition " failed\n", stderr), exit(1)))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

struct target {
    const char *name;
    size_t secret_bytes;
    /* The default, and the largest. 0 for a target that has no size. */
    size_t most_size;
    void (*set_up)(void);
    /* Hands its result to `fold`. */
    void (*operate)(const uint8_t *secret);
    /* Turns random bytes into a case that chance would not bring. */
    void (*shape)(uint8_t *secret, uint64_t number);
    int (*check)(void);
};

static size_t size;

/* Public, and the same for every operation. */
static uint8_t message[1024];

static uint64_t checksum;

/* Makes the digest depend on these bytes, whose count is a multiple of 8. */
static void fold(const void *bytes, size_t length)
{
    uint64_t sum = checksum;
    for (size_t at = 0; at < length; at += sizeof(uint64_t)) {
        uint64_t word;
        memcpy(&word, (const uint8_t *)bytes + at, sizeof word);
        sum = ((sum << 23 | sum >> 41) ^ word) * 0x9e3779b97f4a7c15 + 1;
    }
    checksum = sum;
}

/* SplitMix64. */
static uint64_t next_random(uint64_t *state)
{
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static void write_secrets(const struct target *target, uint64_t seed, uint64_t count)
{
    uint8_t secret[target->secret_bytes];
    for (uint64_t number = 0; number < count; number++) {
        for (size_t at = 0; at < sizeof secret; at++)
            secret[at] = next_random(&seed);
        if (target->shape)
            target->shape(secret, number);
        REQUIRE(fwrite(secret, sizeof secret, 1, stdout) == 1);
    }
}

static uint8_t *read_secrets(const struct target *target, const char *path, size_t *count)
{
    struct stat status;
    int file = open(path, O_RDONLY);
    REQUIRE(file >= 0 && !fstat(file, &status));
    REQUIRE(status.st_size > 0 && status.st_size % target->secret_bytes == 0);
    uint8_t *secrets = malloc(status.st_size);
    REQUIRE(secrets && read(file, secrets, status.st_size) == status.st_size);
    close(file);
    *count = status.st_size / target->secret_bytes;
    return secrets;
}

/* All modes share this copy and the next function's, so a profile of `run` covers the others. */
static __attribute__((noipa)) void operate_on(const struct target *target, const uint8_t *secrets, size_t count)
{
    for (size_t number = 0; number < count; number++)
        target->operate(secrets + number * target->secret_bytes);
}

static __attribute__((noipa)) void print_digest(void)
{
    cfx_declassify(&checksum, sizeof checksum);
    printf("%016" PRIx64 "\n", checksum);
    checksum = 0;
}

static void run_operations(const struct target *target, const char *path)
{
    size_t count;
    const uint8_t *secrets = read_secrets(target, path, &count);
    getppid();
    operate_on(target, secrets, count);
    getppid();
    print_digest();
}

static uint64_t processor_nanoseconds(void)
{
    struct timespec now;
    REQUIRE(!clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now));
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

static void time_operations(const struct target *target, const char *path, uint64_t passes)
{
    size_t count;
    const uint8_t *secrets = read_secrets(target, path, &count);
    operate_on(target, secrets, 1);
    uint64_t started = processor_nanoseconds();
    for (uint64_t pass = 0; pass < passes; pass++)
        operate_on(target, secrets, count);
    fprintf(stderr, "%" PRIu64 "\n", processor_nanoseconds() - started);
    print_digest();
}

/* While a whole table is in the first-level cache, time does not show which lines are used. */
static void evict_first_level_cache(void)
{
    static volatile uint8_t ballast[64 << 10];
    for (size_t at = 0; at < sizeof ballast; at += 64)
        ballast[at] = 1;
}

static uint64_t cycle_count(void)
{
    _mm_mfence();
    _mm_lfence();
    uint64_t count = __rdtsc();
    _mm_lfence();
    return count;
}

static void count_cycles(const struct target *target, const char *path)
{
    size_t count;
    const uint8_t *secrets = read_secrets(target, path, &count);
    uint64_t *cycles = calloc(count, sizeof *cycles);
    REQUIRE(cycles);
    for (size_t number = 0; number < count; number++) {
        evict_first_level_cache();
        uint64_t started = cycle_count();
        operate_on(target, secrets + number * target->secret_bytes, 1);
        cycles[number] = cycle_count() - started;
    }
    for (size_t number = 0; number < count; number++)
        printf("%" PRIu64 " ", cycles[number]);
    putchar('\n');
    print_digest();
}

static uint64_t parse_number(const char *text)
{
    char *rest;
    uint64_t number = strtoull(text, &rest, 10);
    REQUIRE(*text && !*rest);
    return number;
}

static const struct target *set_up(const struct target *target, size_t wanted_size)
{
    REQUIRE(wanted_size <= target->most_size);
    size = wanted_size;
    if (target->set_up)
        target->set_up();
    return target;
}

static const struct target *set_up_named(const char *name, const struct target *targets, size_t target_count)
{
    for (const struct target *target = targets; target < targets + target_count; target++) {
        size_t length = strlen(target->name);
        if (!strncmp(name, target->name, length) && (!name[length] || name[length] == ':'))
            return set_up(target, name[length] ? parse_number(name + length + 1) : target->most_size);
    }
    fprintf(stderr, "no target is called %s\n", name);
    exit(2);
}

static int run_mode(int argc, char **argv, const struct target *targets, size_t target_count)
{
    const char *mode = argc > 1 ? argv[1] : "";
    for (size_t at = 0; at < sizeof message; at++)
        message[at] = at * 131 + 7;

    if (!strcmp(mode, "secrets") && argc == 5) {
        write_secrets(set_up_named(argv[2], targets, target_count), parse_number(argv[3]), parse_number(argv[4]));
    } else if (!strcmp(mode, "run") && argc >= 4 && argc % 2 == 0) {
        for (int at = 2; at < argc; at += 2)
            run_operations(set_up_named(argv[at], targets, target_count), argv[at + 1]);
    } else if (!strcmp(mode, "time") && argc == 5) {
        time_operations(set_up_named(argv[2], targets, target_count), argv[3], parse_number(argv[4]));
    } else if (!strcmp(mode, "cycles") && argc == 4) {
        count_cycles(set_up_named(argv[2], targets, target_count), argv[3]);
    } else if (!strcmp(mode, "check") && argc == 2) {
        for (const struct target *target = targets; target < targets + target_count; target++)
            REQUIRE(!target->check || set_up(target, target->most_size)->check());
    } else {
        fputs("usage: PROGRAM secrets TARGET SEED COUNT | run (TARGET FILE)... | time TARGET FILE PASSES\n"
              "             | cycles TARGET FILE | check\ntargets:",
              stderr);
        for (const struct target *target = targets; target < targets + target_count; target++)
            fprintf(stderr, target->most_size ? " %s[:%zu]" : " %s", target->name, target->most_size);
        fputc('\n', stderr);
        return 2;
    }
    return fflush(stdout) ? 1 : 0;
}
