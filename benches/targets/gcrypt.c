// cc: -lgcrypt
#include "target.h"
#include <gcrypt.h>

static gcry_cipher_hd_t cipher;
static size_t sealed_bytes;

static void open_cipher(int algorithm, int mode, size_t length)
{
    REQUIRE(!gcry_cipher_open(&cipher, algorithm, mode, 0));
    REQUIRE(!gcry_cipher_setkey(cipher, key, gcry_cipher_get_algo_keylen(algorithm)));
    sealed_bytes = length;
}

static void set_up_aes_gcm(void)
{
    open_cipher(GCRY_CIPHER_AES128, GCRY_CIPHER_MODE_GCM, GCM_BYTES);
}

static void set_up_chacha20_poly1305(void)
{
    open_cipher(GCRY_CIPHER_CHACHA20, GCRY_CIPHER_MODE_POLY1305, CHACHA_BYTES);
}

static void seal(void)
{
    REQUIRE(!gcry_cipher_setiv(cipher, message, 12));
    REQUIRE(!gcry_cipher_encrypt(cipher, output, sealed_bytes, message, sealed_bytes));
    REQUIRE(!gcry_cipher_gettag(cipher, tag, sizeof tag));
    fold(tag, sizeof tag);
}

static void x25519(void)
{
    REQUIRE(!gcry_ecc_mul_point(GCRY_ECC_CURVE25519, output, key, x25519_peer));
    fold(output, 32);
}

static void sha512(void)
{
    gcry_md_hash_buffer(GCRY_MD_SHA512, output, key, HASHED_BYTES);
    fold(output, 64);
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {
        {"aes-gcm", 16, set_up_aes_gcm, seal, NULL},
        {"chacha20-poly1305", 32, set_up_chacha20_poly1305, seal, NULL},
        {"x25519", 32, NULL, x25519, NULL},
        {"sha512", HASHED_BYTES, NULL, sha512, NULL},
    };
    REQUIRE(gcry_check_version(NULL) && !gcry_control(GCRYCTL_INITIALIZATION_FINISHED, 0));
    return run_named(argc, argv, targets, LENGTH(targets));
}
