/* Square-and-multiply with a public base and modulus. A target's name has the bits of the modulus, and
 * its size is the bits of the secret exponent. */
#include "frame.h"
#include "modular.h"

static struct modulus modulus;
static word base[MOST_WORDS];

static void choose_numbers(size_t words)
{
    uint64_t seed = 1;
    modulus.words = words;
    for (size_t at = 0; at < words; at++) {
        modulus.value[at] = next_random(&seed);
        base[at] = next_random(&seed);
    }
    modulus.value[0] |= 1;
    modulus.value[words - 1] |= UINT64_C(1) << 63;
    base[words - 1] >>= 1;
    complete_modulus(&modulus);
}

static void set_up_256(void)
{
    choose_numbers(4);
}

static void set_up_1024(void)
{
    choose_numbers(16);
}

static void raise_base(word *result, const uint8_t *exponent, size_t bits)
{
    static const word plain_one[MOST_WORDS] = {1};
    word factor[MOST_WORDS], power[MOST_WORDS];
    enter_montgomery_form(factor, base, &modulus);
    memcpy(power, modulus.one, sizeof power);
    while (bits--) {
        multiply_modulo(power, power, power, &modulus);
        if (bit_of(exponent, bits))
            multiply_modulo(power, power, factor, &modulus);
    }
    multiply_modulo(result, power, plain_one, &modulus);
}

static void exponentiate(const uint8_t *exponent)
{
    word result[MOST_WORDS];
    raise_base(result, exponent, size);
    fold(result, modulus.words * sizeof(word));
}

/* The answers are from Python's `pow`, with the message as the exponent. */
static int check(void)
{
    word result[MOST_WORDS];
    raise_base(result, message, size);
    return result[0] == (modulus.words == 4 ? 0x54403829bd8816bd : 0x35a8d5ae06862740);
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {
        {"modulo-256", 32, 256, set_up_256, exponentiate, NULL, check},
        {"modulo-1024", 128, 1024, set_up_1024, exponentiate, NULL, check},
    };
    return run_mode(argc, argv, targets, LENGTH(targets));
}
