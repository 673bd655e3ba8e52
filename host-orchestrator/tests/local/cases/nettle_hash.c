// cc: -lnettle
#include "case.h"
#include <nettle/hmac.h>
#include <nettle/sha2.h>
#include <nettle/sha3.h>

static void operate(void)
{
    uint8_t digest[64];

    struct sha512_ctx sha512;
    sha512_init(&sha512);
    sha512_update(&sha512, sizeof key, key);
    sha512_digest(&sha512, 64, digest);
    emit(digest, 64);

    struct sha3_256_ctx sha3;
    sha3_256_init(&sha3);
    sha3_256_update(&sha3, sizeof key, key);
    sha3_256_digest(&sha3, 32, digest);
    emit(digest, 32);

    struct hmac_sha256_ctx hmac;
    hmac_sha256_set_key(&hmac, sizeof key, key);
    hmac_sha256_update(&hmac, sizeof message, message);
    hmac_sha256_digest(&hmac, 32, digest);
    emit(digest, 32);
}
