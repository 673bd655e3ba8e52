// cc: -lhogweed -lnettle
#include "target.h"
#include <nettle/chacha-poly1305.h>
#include <nettle/eddsa.h>
#include <nettle/gcm.h>
#include <nettle/sha2.h>

static struct gcm_aes128_ctx gcm;
static struct chacha_poly1305_ctx chacha;
static uint8_t public_key[ED25519_KEY_SIZE];

static void set_up_aes_gcm(void)
{
    gcm_aes128_set_key(&gcm, key);
}

static void aes_gcm(void)
{
    gcm_aes128_set_iv(&gcm, GCM_IV_SIZE, message);
    gcm_aes128_encrypt(&gcm, GCM_BYTES, output, message);
    gcm_aes128_digest(&gcm, sizeof tag, tag);
    fold(tag, sizeof tag);
}

static void set_up_chacha20_poly1305(void)
{
    chacha_poly1305_set_key(&chacha, key);
}

static void chacha20_poly1305(void)
{
    chacha_poly1305_set_nonce(&chacha, message);
    chacha_poly1305_encrypt(&chacha, CHACHA_BYTES, output, message);
    chacha_poly1305_digest(&chacha, sizeof tag, tag);
    fold(tag, sizeof tag);
}

static void set_up_ed25519(void)
{
    ed25519_sha512_public_key(public_key, key);
}

static void ed25519(void)
{
    ed25519_sha512_sign(public_key, key, SIGNED_BYTES, message, output);
    fold(output, ED25519_SIGNATURE_SIZE);
}

static void sha512(void)
{
    struct sha512_ctx hash;
    sha512_init(&hash);
    sha512_update(&hash, HASHED_BYTES, key);
    sha512_digest(&hash, SHA512_DIGEST_SIZE, output);
    fold(output, SHA512_DIGEST_SIZE);
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {
        {"aes-gcm", 16, set_up_aes_gcm, aes_gcm, NULL},
        {"chacha20-poly1305", 32, set_up_chacha20_poly1305, chacha20_poly1305, NULL},
        {"ed25519", 32, set_up_ed25519, ed25519, NULL},
        {"sha512", HASHED_BYTES, NULL, sha512, NULL},
    };
    return run_named(argc, argv, targets, LENGTH(targets));
}
