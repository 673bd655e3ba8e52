// cc: -lmbedcrypto
/* Checks an HMAC-SHA-256 tag with a comparison that stops at the first wrong byte. A secret is the key
 * and the offered tag. The size is the message's, in bytes. */
#include "frame.h"
#include <mbedtls/md.h>

enum { KEY_BYTES = 32, TAG_BYTES = 32 };

static void authenticate(const uint8_t *key, uint8_t *tag)
{
    REQUIRE(!mbedtls_md_hmac(mbedtls_md_info_from_type(MBEDTLS_MD_SHA256), key, KEY_BYTES, message, size, tag));
}

static __attribute__((noipa)) int are_equal(const uint8_t *one, const uint8_t *other, size_t length)
{
    for (size_t at = 0; at < length; at++) {
        if (one[at] != other[at])
            return 0;
    }
    return 1;
}

static uint64_t is_authentic(const uint8_t *secret)
{
    uint8_t expected[TAG_BYTES];
    authenticate(secret, expected);
    uint64_t verdict = are_equal(expected, secret + KEY_BYTES, TAG_BYTES);
    cfx_declassify(&verdict, sizeof verdict);
    return verdict;
}

static void verify(const uint8_t *secret)
{
    uint64_t verdict = is_authentic(secret);
    fold(&verdict, sizeof verdict);
}

/* Of 33 secrets in a row, the first has the right tag, and each other its first wrong byte elsewhere. */
static void place_mismatch(uint8_t *secret, uint64_t number)
{
    size_t right_bytes = (TAG_BYTES + number * 10) % (TAG_BYTES + 1);
    uint8_t expected[TAG_BYTES], *offered = secret + KEY_BYTES;
    authenticate(secret, expected);
    memcpy(offered, expected, right_bytes);
    if (right_bytes < TAG_BYTES && offered[right_bytes] == expected[right_bytes])
        offered[right_bytes] ^= 1;
}

static int check(void)
{
    uint8_t secret[KEY_BYTES + TAG_BYTES] = {0};
    for (uint64_t number = 0; number <= TAG_BYTES; number++) {
        place_mismatch(secret, number);
        if (is_authentic(secret) != (number == 0))
            return 0;
    }
    return 1;
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {
        {"verify", KEY_BYTES + TAG_BYTES, sizeof message, NULL, verify, place_mismatch, check},
    };
    return run_mode(argc, argv, targets, LENGTH(targets));
}
