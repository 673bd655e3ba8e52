// cc: -lsodium
#include "target.h"
#include <sodium.h>

static uint8_t signing_key[crypto_sign_SECRETKEYBYTES];

static void set_up_ed25519(void)
{
    uint8_t public_key[crypto_sign_PUBLICKEYBYTES];
    REQUIRE(!crypto_sign_seed_keypair(public_key, signing_key, key));
}

static void ed25519(void)
{
    REQUIRE(!crypto_sign_detached(output, NULL, message, SIGNED_BYTES, signing_key));
    fold(output, crypto_sign_BYTES);
}

static void sha512(void)
{
    REQUIRE(!crypto_hash_sha512(output, key, HASHED_BYTES));
    fold(output, crypto_hash_sha512_BYTES);
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {
        {"ed25519", 32, set_up_ed25519, ed25519, NULL},
        {"sha512", HASHED_BYTES, NULL, sha512, NULL},
    };
    REQUIRE(sodium_init() >= 0);
    return run_named(argc, argv, targets, LENGTH(targets));
}
