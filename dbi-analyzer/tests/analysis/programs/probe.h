/* What the test programs share. A probe is a labelled load, which the test looks up in the profile. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cfx.h"

#define PROBE(expected, address) \
    __asm__ volatile("probe_" #expected "_%c1_%=: testb $0, %0; cmp %%rsp, %%rsp" \
                     : : "m"(*(const char *)(address)), "i"(__LINE__) : "cc", "memory")

/* The byte at `address` must be secret, or public, whenever this runs. */
#define SECRET(address) PROBE(secret, address)
#define PUBLIC(address) PROBE(public, address)

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition); \
            _exit(1); \
        } \
    } while (0)

/* Runs the function that the first argument names. */
#define CASE(function) \
    if (strcmp(argv[1], #function) == 0) \
        return function(), 0

static _Alignas(64) unsigned char key[64];

static inline void read_key(void)
{
    int file = open("key", O_RDONLY);
    CHECK(read(file, key, sizeof key) == sizeof key);
    close(file);
}
