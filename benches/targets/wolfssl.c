// cc: -lwolfssl
#include "target.h"
#include <wolfssl/options.h>
#include <wolfssl/wolfcrypt/aes.h>
#include <wolfssl/wolfcrypt/asn.h>
#include <wolfssl/wolfcrypt/chacha20_poly1305.h>
#include <wolfssl/wolfcrypt/curve25519.h>
#include <wolfssl/wolfcrypt/ecc.h>
#include <wolfssl/wolfcrypt/ed25519.h>
#include <wolfssl/wolfcrypt/rsa.h>

static WC_RNG generator;
static Aes aes;
static curve25519_key exchange_key, peer;
static ecc_key ecdsa_key;
static ed25519_key ed25519_pair;
static RsaKey rsa_key;
static word32 output_bytes;

static void set_up_aes_gcm(void)
{
    REQUIRE(!wc_AesInit(&aes, NULL, INVALID_DEVID) && !wc_AesGcmSetKey(&aes, key, 16));
}

static void aes_gcm(void)
{
    REQUIRE(!wc_AesGcmEncrypt(&aes, output, message, GCM_BYTES, message, 12, tag, sizeof tag, NULL, 0));
    fold(tag, sizeof tag);
}

static void chacha20_poly1305(void)
{
    REQUIRE(!wc_ChaCha20Poly1305_Encrypt(key, message, NULL, 0, message, CHACHA_BYTES, output, tag));
    fold(tag, sizeof tag);
}

static void set_up_x25519(void)
{
    REQUIRE(!wc_curve25519_init(&exchange_key) && !wc_curve25519_init(&peer));
    REQUIRE(!wc_curve25519_import_private_ex(key, 32, &exchange_key, EC25519_LITTLE_ENDIAN));
    REQUIRE(!wc_curve25519_import_public_ex(x25519_peer, sizeof x25519_peer, &peer, EC25519_LITTLE_ENDIAN));
}

static void x25519(void)
{
    output_bytes = sizeof output;
    REQUIRE(!wc_curve25519_shared_secret_ex(&exchange_key, &peer, output, &output_bytes, EC25519_LITTLE_ENDIAN));
    fold(output, 32);
}

static void set_up_ecdsa(void)
{
    REQUIRE(!wc_InitRng(&generator) && !wc_ecc_init(&ecdsa_key));
    REQUIRE(!wc_ecc_import_private_key_ex(key, 32, NULL, 0, &ecdsa_key, ECC_SECP256R1));
    REQUIRE(!wc_ecc_make_pub(&ecdsa_key, NULL));
}

static void ecdsa(void)
{
    output_bytes = sizeof output;
    REQUIRE(!wc_ecc_sign_hash(message, SIGNED_BYTES, output, &output_bytes, &generator, &ecdsa_key));
}

static int check_ecdsa(void)
{
    int is_valid = 0;
    return !wc_ecc_verify_hash(output, output_bytes, message, SIGNED_BYTES, &is_valid, &ecdsa_key) && is_valid;
}

static void set_up_ed25519(void)
{
    uint8_t public_key[ED25519_PUB_KEY_SIZE];
    REQUIRE(!wc_ed25519_init(&ed25519_pair) && !wc_ed25519_import_private_only(key, 32, &ed25519_pair));
    REQUIRE(!wc_ed25519_make_public(&ed25519_pair, public_key, sizeof public_key));
    REQUIRE(!wc_ed25519_import_private_key(key, 32, public_key, sizeof public_key, &ed25519_pair));
}

static void ed25519(void)
{
    output_bytes = sizeof output;
    REQUIRE(!wc_ed25519_sign_msg(message, SIGNED_BYTES, output, &output_bytes, &ed25519_pair));
    fold(output, ED25519_SIG_SIZE);
}

static void set_up_rsa(void)
{
    word32 at = 0;
    REQUIRE(!wc_InitRng(&generator) && !wc_InitRsaKey(&rsa_key, NULL));
    REQUIRE(!wc_RsaPrivateKeyDecode(key, &at, &rsa_key, key_bytes));
}

static void rsa(void)
{
    uint8_t digest_info[MAX_DER_DIGEST_SZ];
    word32 length = wc_EncodeSignature(digest_info, message, SIGNED_BYTES, SHA256h);
    REQUIRE(wc_RsaSSL_Sign(digest_info, length, output, 256, &rsa_key, &generator) == 256);
    fold(output, 256);
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {
        {"aes-gcm", 16, set_up_aes_gcm, aes_gcm, NULL},
        {"chacha20-poly1305", 32, NULL, chacha20_poly1305, NULL},
        {"x25519", 32, set_up_x25519, x25519, NULL},
        {"ecdsa", 32, set_up_ecdsa, ecdsa, check_ecdsa},
        {"ed25519", 32, set_up_ed25519, ed25519, NULL},
        {"rsa", 1, set_up_rsa, rsa, NULL},
    };
    REQUIRE(!wolfCrypt_Init());
    return run_named(argc, argv, targets, LENGTH(targets));
}
