// cc: -lsodium
#include "case.h"
#include <sodium.h>

static void operate(void)
{
    enum { VARIANT = sodium_base64_VARIANT_ORIGINAL };
    char text[sodium_base64_ENCODED_LEN(KEY_BYTES, VARIANT)];
    uint8_t decoded[KEY_BYTES];
    REQUIRE(sodium_init() >= 0);
    sodium_bin2base64(text, sizeof text, key, sizeof key, VARIANT);
    emit(text, sizeof text);
    REQUIRE(!sodium_base642bin(decoded, sizeof decoded, text, sizeof text - 1, NULL, NULL, NULL,
                               VARIANT));
    emit(decoded, sizeof decoded);
}
