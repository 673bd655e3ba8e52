// cc: -lsodium
#include "case.h"
#include <sodium.h>

static void operate(void)
{
    uint8_t digest[64];
    REQUIRE(sodium_init() >= 0);
    crypto_hash_sha512(digest, key, sizeof key);
    emit(digest, 64);
    crypto_auth_hmacsha256(digest, message, sizeof message, key);
    emit(digest, 32);
    crypto_generichash(digest, 64, message, sizeof message, key, sizeof key);
    emit(digest, 64);
}
