/* The block cipher IDEA: a key schedule, then as many bytes as the size says. */
#include "frame.h"

enum { ROUNDS = 8, SUBKEYS = 6 * ROUNDS + 4, KEY_BYTES = 16, BLOCK_BYTES = 8 };

/* Modulo 65537, where 0 stands for 65536. */
static uint16_t multiply(uint16_t a, uint16_t b)
{
    if (a == 0)
        return 1 - b;
    if (b == 0)
        return 1 - a;
    uint32_t product = (uint32_t)a * b;
    uint16_t low = product, high = product >> 16;
    return low - high + (low < high);
}

static uint16_t read_word(const uint8_t *bytes)
{
    return bytes[0] << 8 | bytes[1];
}

static void write_word(uint8_t *bytes, uint16_t word)
{
    bytes[0] = word >> 8;
    bytes[1] = word;
}

/* Each eight subkeys are the previous eight, rotated left by 25 bits. */
static void expand_key(const uint8_t *key, uint16_t *subkeys)
{
    for (int at = 0; at < 8; at++)
        subkeys[at] = read_word(key + 2 * at);
    for (int at = 8; at < SUBKEYS; at++) {
        const uint16_t *previous = subkeys + at / 8 * 8 - 8;
        subkeys[at] = previous[(at + 1) % 8] << 9 | previous[(at + 2) % 8] >> 7;
    }
}

static void encrypt_block(const uint16_t *subkeys, const uint8_t *from, uint8_t *to)
{
    uint16_t a = read_word(from), b = read_word(from + 2), c = read_word(from + 4), d = read_word(from + 6);
    for (int round = 0; round < ROUNDS; round++, subkeys += 6) {
        a = multiply(a, subkeys[0]);
        b += subkeys[1];
        c += subkeys[2];
        d = multiply(d, subkeys[3]);
        uint16_t left = multiply(a ^ c, subkeys[4]);
        uint16_t right = multiply(left + (b ^ d), subkeys[5]);
        left += right;
        uint16_t crossed = b ^ left;
        a ^= right;
        b = c ^ right;
        c = crossed;
        d ^= left;
    }
    write_word(to, multiply(a, subkeys[0]));
    write_word(to + 2, c + subkeys[1]);
    write_word(to + 4, b + subkeys[2]);
    write_word(to + 6, multiply(d, subkeys[3]));
}

static void encrypt_message(const uint8_t *key)
{
    uint16_t subkeys[SUBKEYS];
    uint8_t block[BLOCK_BYTES];
    expand_key(key, subkeys);
    for (size_t at = 0; at + BLOCK_BYTES <= size; at += BLOCK_BYTES) {
        encrypt_block(subkeys, message + at, block);
        fold(block, sizeof block);
    }
}

/* Every other key gets a run of 32 zero bits, and so a zero subkey after each rotation. */
static void clear_subkeys(uint8_t *key, uint64_t number)
{
    for (size_t at = 0; number % 2 == 0 && at < 4; at++)
        key[(number / 2 + at) % KEY_BYTES] = 0;
}

static int gives(const char *key, const char *plaintext, const char *ciphertext)
{
    uint16_t subkeys[SUBKEYS];
    uint8_t block[BLOCK_BYTES];
    expand_key((const uint8_t *)key, subkeys);
    encrypt_block(subkeys, (const uint8_t *)plaintext, block);
    return !memcmp(block, ciphertext, sizeof block);
}

static int check(void)
{
    static const char zeros[KEY_BYTES];
    return gives("\0\1\0\2\0\3\0\4\0\5\0\6\0\7\0\10", "\0\0\0\1\0\2\0\3", "\x11\xfb\xed\x2b\x01\x98\x6d\xe5") &&
           gives(zeros, zeros, "\0\1\0\1\0\0\0\0");
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {
        {"encrypt", KEY_BYTES, sizeof message, NULL, encrypt_message, clear_subkeys, check},
    };
    return run_mode(argc, argv, targets, LENGTH(targets));
}
