// cc: -lhogweed
#include "case.h"
#include <nettle/eddsa.h>

static void operate(void)
{
    uint8_t public_key[ED25519_KEY_SIZE], signature[ED25519_SIGNATURE_SIZE];
    ed25519_sha512_public_key(public_key, key);
    ed25519_sha512_sign(public_key, key, sizeof message, message, signature);
    emit(signature, sizeof signature);
}
