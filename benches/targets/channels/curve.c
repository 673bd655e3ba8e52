/* Double-and-add on NIST P-256, in Jacobian coordinates. The size is the bits of the secret scalar. */
#include "frame.h"
#include "modular.h"

enum { WORDS = 4 };

typedef word element[WORDS];

/* (x / z^2, y / z^3), in Montgomery form. z is 0 for the point at infinity. */
struct point {
    element x, y, z;
};

static struct modulus field = {
    .words = WORDS,
    .value = {0xffffffffffffffff, 0x00000000ffffffff, 0, 0xffffffff00000001},
};
static struct point generator;

static void field_add(element sum, const element a, const element b)
{
    add_modulo(sum, a, b, &field);
}

static void field_subtract(element difference, const element a, const element b)
{
    if (subtract(difference, a, b, WORDS))
        add(difference, difference, field.value, WORDS);
}

static void field_multiply(element product, const element a, const element b)
{
    multiply_modulo(product, a, b, &field);
}

static int is_zero(const element a)
{
    for (size_t at = 0; at < WORDS; at++) {
        if (a[at])
            return 0;
    }
    return 1;
}

static void double_point(struct point *p)
{
    element slope, y_squared, s, t;
    if (is_zero(p->z))
        return;
    /* slope = 3 (x - z^2) (x + z^2) */
    field_multiply(t, p->z, p->z);
    field_subtract(slope, p->x, t);
    field_add(t, p->x, t);
    field_multiply(t, slope, t);
    field_add(slope, t, t);
    field_add(slope, slope, t);
    /* z' = 2 y z, and s = 4 x y^2 */
    field_add(t, p->y, p->y);
    field_multiply(p->z, p->z, t);
    field_multiply(y_squared, p->y, t);
    field_multiply(s, p->x, y_squared);
    field_add(s, s, s);
    /* x' = slope^2 - 2 s */
    field_multiply(p->x, slope, slope);
    field_subtract(p->x, p->x, s);
    field_subtract(p->x, p->x, s);
    /* y' = slope (s - x') - 8 y^4 */
    field_subtract(s, s, p->x);
    field_multiply(s, slope, s);
    field_multiply(t, y_squared, y_squared);
    field_add(t, t, t);
    field_subtract(p->y, s, t);
}

/* Adds q, whose z is 1. */
static void add_point(struct point *p, const struct point *q)
{
    element run, rise, run_cubed, v, t;
    if (is_zero(p->z)) {
        *p = *q;
        return;
    }
    field_multiply(t, p->z, p->z);
    field_multiply(run, q->x, t);
    field_subtract(run, run, p->x);
    field_multiply(t, t, p->z);
    field_multiply(rise, q->y, t);
    field_subtract(rise, rise, p->y);
    if (is_zero(run)) {
        if (is_zero(rise))
            double_point(p);
        else
            memset(p, 0, sizeof *p);
        return;
    }
    /* z' = z run, and v = x run^2 */
    field_multiply(p->z, p->z, run);
    field_multiply(t, run, run);
    field_multiply(run_cubed, t, run);
    field_multiply(v, p->x, t);
    /* x' = rise^2 - run^3 - 2 v */
    field_multiply(p->x, rise, rise);
    field_subtract(p->x, p->x, run_cubed);
    field_subtract(p->x, p->x, v);
    field_subtract(p->x, p->x, v);
    /* y' = rise (v - x') - y run^3 */
    field_subtract(v, v, p->x);
    field_multiply(v, rise, v);
    field_multiply(t, p->y, run_cubed);
    field_subtract(p->y, v, t);
}

static void multiply_generator(struct point *product, const uint8_t *scalar, size_t bits)
{
    memset(product, 0, sizeof *product);
    while (bits--) {
        double_point(product);
        if (bit_of(scalar, bits))
            add_point(product, &generator);
    }
}

static void set_up_curve(void)
{
    static const element x = {0xf4a13945d898c296, 0x77037d812deb33a0, 0xf8bce6e563a440f2, 0x6b17d1f2e12c4247};
    static const element y = {0xcbb6406837bf51f5, 0x2bce33576b315ece, 0x8ee7eb4a7c0f9e16, 0x4fe342e2fe1a7f9b};
    complete_modulus(&field);
    enter_montgomery_form(generator.x, x, &field);
    enter_montgomery_form(generator.y, y, &field);
    memcpy(generator.z, field.one, sizeof generator.z);
}

static void multiply(const uint8_t *scalar)
{
    struct point product;
    multiply_generator(&product, scalar, size);
    fold(&product, sizeof product);
}

/* Every other scalar starts with zeros, so that the sum stays at infinity for longer. */
static void clear_top_bits(uint8_t *scalar, uint64_t number)
{
    for (size_t bit = 0; number % 2 == 1 && bit <= number / 2 % 8 && bit < size; bit++)
        scalar[(size - 1 - bit) / 8] &= ~(1 << (size - 1 - bit) % 8);
}

/* The answer is OpenSSL's public key for the message as a private key. */
static int check(void)
{
    static const element expected_x = {0x7da0ec206e0b4e4f, 0x9f465faf94aa4780, 0xcd4465ac5b2fdc52, 0x6567353095a7c1bd};
    struct point product;
    element x, z_squared;
    multiply_generator(&product, message, size);
    enter_montgomery_form(x, expected_x, &field);
    field_multiply(z_squared, product.z, product.z);
    field_multiply(x, x, z_squared);
    return !is_zero(product.z) && !compare(x, product.x, WORDS);
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {{"p256", 32, 256, set_up_curve, multiply, clear_top_bits, check}};
    return run_mode(argc, argv, targets, LENGTH(targets));
}
