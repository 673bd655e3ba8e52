/* Textbook arithmetic modulo an odd number of several words, least significant first. Nothing here
 * tries to take constant time. Products are Montgomery's, with R = 2^(64 * words). */
#include <stdint.h>
#include <string.h>

enum { MOST_WORDS = 16 };

typedef uint64_t word;
typedef unsigned __int128 double_word;

struct modulus {
    size_t words;
    word value[MOST_WORDS];
    /* -1 / value, modulo 2^64. */
    word inverse;
    /* R and its square, reduced. */
    word one[MOST_WORDS], r_squared[MOST_WORDS];
};

static int compare(const word *a, const word *b, size_t words)
{
    while (words--) {
        if (a[words] != b[words])
            return a[words] > b[words] ? 1 : -1;
    }
    return 0;
}

static word add(word *sum, const word *a, const word *b, size_t words)
{
    word carry = 0;
    for (size_t at = 0; at < words; at++) {
        double_word wide = (double_word)a[at] + b[at] + carry;
        sum[at] = wide;
        carry = wide >> 64;
    }
    return carry;
}

static word subtract(word *difference, const word *a, const word *b, size_t words)
{
    word borrow = 0;
    for (size_t at = 0; at < words; at++) {
        double_word wide = (double_word)a[at] - b[at] - borrow;
        difference[at] = wide;
        borrow = wide >> 64 & 1;
    }
    return borrow;
}

/* Adds a * factor to sum, and returns the word that does not fit. */
static word add_multiple(word *sum, const word *a, word factor, size_t words)
{
    word carry = 0;
    for (size_t at = 0; at < words; at++) {
        double_word wide = (double_word)a[at] * factor + sum[at] + carry;
        sum[at] = wide;
        carry = wide >> 64;
    }
    return carry;
}

static void add_modulo(word *sum, const word *a, const word *b, const struct modulus *m)
{
    if (add(sum, a, b, m->words) || compare(sum, m->value, m->words) >= 0)
        subtract(sum, sum, m->value, m->words);
}

/* a * b / R. */
static void multiply_modulo(word *product, const word *a, const word *b, const struct modulus *m)
{
    size_t words = m->words;
    word wide[2 * MOST_WORDS], overflow = 0;
    memset(wide, 0, words * sizeof(word));
    for (size_t at = 0; at < words; at++) {
        double_word top = (double_word)overflow + add_multiple(wide + at, a, b[at], words);
        top += add_multiple(wide + at, m->value, wide[at] * m->inverse, words);
        wide[at + words] = top;
        overflow = top >> 64;
    }
    if (overflow || compare(wide + words, m->value, words) >= 0)
        subtract(product, wide + words, m->value, words);
    else
        memcpy(product, wide + words, words * sizeof(word));
}

/* Fills in the rest from `words` and `value`, whose top bit is set. */
static void complete_modulus(struct modulus *m)
{
    static const word zero[MOST_WORDS];
    word inverse = 1;
    for (int step = 0; step < 6; step++)
        inverse *= 2 - m->value[0] * inverse;
    m->inverse = -inverse;
    subtract(m->one, zero, m->value, m->words);
    memcpy(m->r_squared, m->one, sizeof m->one);
    for (size_t bit = 0; bit < 64 * m->words; bit++)
        add_modulo(m->r_squared, m->r_squared, m->r_squared, m);
}

static void enter_montgomery_form(word *to, const word *from, const struct modulus *m)
{
    multiply_modulo(to, from, m->r_squared, m);
}

static int bit_of(const uint8_t *number, size_t bit)
{
    return number[bit / 8] >> bit % 8 & 1;
}
