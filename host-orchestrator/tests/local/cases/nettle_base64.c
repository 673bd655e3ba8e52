// cc: -lnettle
#include "case.h"
#include <nettle/base64.h>

static void operate(void)
{
    char text[BASE64_ENCODE_RAW_LENGTH(KEY_BYTES)];
    base64_encode_raw(text, sizeof key, key);
    emit(text, sizeof text);

    struct base64_decode_ctx decoder;
    uint8_t decoded[BASE64_DECODE_LENGTH(sizeof text)];
    size_t length;
    base64_decode_init(&decoder);
    REQUIRE(base64_decode_update(&decoder, &length, decoded, sizeof text, text));
    REQUIRE(base64_decode_final(&decoder));
    emit(decoded, length);
}
