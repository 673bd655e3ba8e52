// cc: -ltommath
/* LibTomMath's variable-time integers, with a public modulus of 240 bits. The size of `exptmod` is the
 * bits of its secret exponent. */
#include "frame.h"
#include <tommath.h>

enum { DIGITS = 4, NUMBER_BYTES = DIGITS * sizeof(mp_digit), NUMBER_BITS = DIGITS * MP_DIGIT_BIT };

static mp_int modulus, base, operand, result;

static void import(mp_int *number, const uint8_t *bytes, size_t bits)
{
    int digits = 0;
    for (; bits >= MP_DIGIT_BIT; bits -= MP_DIGIT_BIT, digits++) {
        memcpy(&number->dp[digits], bytes + digits * sizeof(mp_digit), sizeof(mp_digit));
        number->dp[digits] &= MP_MASK;
    }
    if (bits) {
        memcpy(&number->dp[digits], bytes + digits * sizeof(mp_digit), sizeof(mp_digit));
        number->dp[digits++] &= ((mp_digit)1 << bits) - 1;
    }
    number->used = digits;
    mp_clamp(number);
}

static void choose_numbers(void)
{
    REQUIRE(mp_init_multi(&modulus, &base, &operand, &result, NULL) == MP_OKAY);
    import(&modulus, message, NUMBER_BITS);
    import(&base, message + NUMBER_BYTES, NUMBER_BITS - 8);
    REQUIRE(mp_isodd(&modulus));
}

static void compare(const uint8_t *secret)
{
    import(&operand, secret, NUMBER_BITS);
    int64_t order = mp_cmp(&operand, &modulus);
    fold(&order, sizeof order);
}

/* The top 0 to 4 digits are those of the modulus. */
static void share_digits(uint8_t *secret, uint64_t number)
{
    size_t shared = number % (DIGITS + 1) * sizeof(mp_digit);
    memcpy(secret + NUMBER_BYTES - shared, message + NUMBER_BYTES - shared, shared);
}

/* The library keeps the digits above the used ones at zero. */
static void fold_result(void)
{
    fold(result.dp, NUMBER_BYTES);
}

static void multiply(const uint8_t *secret)
{
    import(&operand, secret, NUMBER_BITS);
    REQUIRE(mp_mulmod(&operand, &base, &modulus, &result) == MP_OKAY);
    fold_result();
}

static void exponentiate(const uint8_t *secret)
{
    import(&operand, secret, size);
    REQUIRE(mp_exptmod(&base, &operand, &modulus, &result) == MP_OKAY);
    fold_result();
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {
        {"cmp", NUMBER_BYTES, 0, choose_numbers, compare, share_digits, NULL},
        {"mulmod", NUMBER_BYTES, 0, choose_numbers, multiply, NULL, NULL},
        {"exptmod", NUMBER_BYTES, NUMBER_BITS, choose_numbers, exponentiate, NULL, NULL},
    };
    return run_mode(argc, argv, targets, LENGTH(targets));
}
