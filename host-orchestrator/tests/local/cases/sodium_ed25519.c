// cc: -lsodium
#include "case.h"
#include <sodium.h>

static void operate(void)
{
    uint8_t public_key[32], secret_key[64], signature[64];
    REQUIRE(sodium_init() >= 0);
    crypto_sign_seed_keypair(public_key, secret_key, key);
    crypto_sign_detached(signature, NULL, message, sizeof message, secret_key);
    emit(signature, sizeof signature);
}
