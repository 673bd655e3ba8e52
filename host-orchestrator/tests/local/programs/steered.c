// cc: -g
// steered KEY WORD...: lets the key steer what each word names, and prints the results.
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "../../../../include/cfx.h"

#define APART __attribute__((noipa))

static uint8_t key[16];
static volatile uint32_t table[256];
static volatile uint32_t cell, parity;

#ifdef REBUILT
APART int padding(int count) { return printf("%d\n", count) + printf("%x\n", count); }
#endif

static inline uint32_t entry(uint8_t index) {
    return table[index]; // the look-up
}

APART uint32_t substitute(const uint8_t *bytes, int count) {
    uint32_t sum = 0;
    for (int at = 0; at < count; at++) sum = sum * 3 + entry(bytes[at]);
    return sum;
}

APART uint32_t cipher(void) { return substitute(key, 4) + 1; }

// Stands for the printing of a finished signature.
APART uint32_t encode(void) { return substitute(key + 8, 2) + 2; }

APART void decide(uint8_t byte) {
    if (byte & 1) parity = 100; // the branch
}

APART uint32_t divide(uint32_t by) {
    return 4000000000u / (by + 1); // the division
}

APART void flip(uint32_t value) {
    for (int round = 0; round < 8; round++) cell = value ^ -(round & 1); // the store
}

// Only the path says what `parity` holds, so the look-up is secret once the branch is linear.
APART uint32_t follow(void) { return table[parity]; }

APART void announce(uint8_t byte) {
    if (byte & 1) cell = getppid() > 0;
}

// Prints without a table or a branch.
APART void show(uint32_t value) {
    cfx_declassify(&value, sizeof value);
    printf("%08x\n", value);
}

int main(int count, char **words) {
    if (count < 2 || read(open(words[1], O_RDONLY), key, sizeof key) != sizeof key) return 1;
    for (uint32_t at = 0; at < 256; at++) table[at] = at * 2654435761u;
    for (char **word = words + 2; *word; word++) {
        if (!strcmp(*word, "cipher")) show(cipher());
        if (!strcmp(*word, "encode")) show(encode());
        if (!strcmp(*word, "decide")) decide(key[0]), decide(~key[0]), show(parity);
        if (!strcmp(*word, "follow")) parity = 0, decide(key[0]), show(follow());
        if (!strcmp(*word, "divide")) show(divide(key[1]));
        if (!strcmp(*word, "announce")) announce(key[0]), announce(~key[0]), show(cell);
        if (!strcmp(*word, "flip")) flip(key[2]);
        if (!strcmp(*word, "release")) cfx_declassify(key, sizeof key);
        if (!strcmp(*word, "fail")) return 3;
    }
    return 0;
}
