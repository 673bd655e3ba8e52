// cc: -lmbedcrypto
#include "case.h"
#include <mbedtls/base64.h>

static void operate(void)
{
    uint8_t text[2 * KEY_BYTES], decoded[KEY_BYTES];
    size_t length;
    REQUIRE(!mbedtls_base64_encode(text, sizeof text, &length, key, sizeof key));
    emit(text, length);
    REQUIRE(!mbedtls_base64_decode(decoded, sizeof decoded, &length, text, length));
    emit(decoded, length);
}
