// cc: -lmbedcrypto
#include "target.h"
#include <mbedtls/base64.h>
#include <mbedtls/chachapoly.h>
#include <mbedtls/ctr_drbg.h>
#include <mbedtls/ecdh.h>
#include <mbedtls/ecdsa.h>
#include <mbedtls/entropy.h>
#include <mbedtls/gcm.h>
#include <mbedtls/pk.h>

static mbedtls_entropy_context entropy;
static mbedtls_ctr_drbg_context generator;
#define RANDOM mbedtls_ctr_drbg_random, &generator

static mbedtls_gcm_context gcm;
static mbedtls_chachapoly_context chachapoly;
static mbedtls_ecp_keypair pair;
static mbedtls_ecp_point peer;
static mbedtls_pk_context rsa_key;
static size_t output_bytes;

static void seed(void)
{
    mbedtls_entropy_init(&entropy);
    mbedtls_ctr_drbg_init(&generator);
    REQUIRE(!mbedtls_ctr_drbg_seed(&generator, mbedtls_entropy_func, &entropy, NULL, 0));
}

static void set_up_aes_gcm(void)
{
    mbedtls_gcm_init(&gcm);
    REQUIRE(!mbedtls_gcm_setkey(&gcm, MBEDTLS_CIPHER_ID_AES, key, 128));
}

static void aes_gcm(void)
{
    REQUIRE(!mbedtls_gcm_crypt_and_tag(&gcm, MBEDTLS_GCM_ENCRYPT, GCM_BYTES, message, 12, NULL, 0, message,
                                       output, sizeof tag, tag));
    fold(tag, sizeof tag);
}

static void base64(void)
{
    REQUIRE(!mbedtls_base64_decode(output, sizeof output, &output_bytes, key, BASE64_BYTES));
    fold(output, BASE64_BYTES / 4 * 3);
}

static void set_up_chacha20_poly1305(void)
{
    mbedtls_chachapoly_init(&chachapoly);
    REQUIRE(!mbedtls_chachapoly_setkey(&chachapoly, key));
}

static void chacha20_poly1305(void)
{
    REQUIRE(!mbedtls_chachapoly_encrypt_and_tag(&chachapoly, CHACHA_BYTES, message, NULL, 0, message, output, tag));
    fold(tag, sizeof tag);
}

static void read_pair(mbedtls_ecp_group_id curve)
{
    seed();
    mbedtls_ecp_keypair_init(&pair);
    REQUIRE(!mbedtls_ecp_read_key(curve, &pair, key, 32));
}

static void set_up_x25519(void)
{
    read_pair(MBEDTLS_ECP_DP_CURVE25519);
    mbedtls_ecp_point_init(&peer);
    REQUIRE(!mbedtls_ecp_point_read_binary(&pair.grp, &peer, x25519_peer, sizeof x25519_peer));
}

static void x25519(void)
{
    mbedtls_mpi shared;
    mbedtls_mpi_init(&shared);
    REQUIRE(!mbedtls_ecdh_compute_shared(&pair.grp, &shared, &peer, &pair.d, RANDOM));
    REQUIRE(!mbedtls_mpi_write_binary_le(&shared, output, 32));
    mbedtls_mpi_free(&shared);
    fold(output, 32);
}

static void set_up_ecdsa(void)
{
    read_pair(MBEDTLS_ECP_DP_SECP256R1);
    REQUIRE(!mbedtls_ecp_mul(&pair.grp, &pair.Q, &pair.d, &pair.grp.G, RANDOM));
}

static void ecdsa(void)
{
    REQUIRE(!mbedtls_ecdsa_write_signature(&pair, MBEDTLS_MD_SHA256, message, SIGNED_BYTES, output, &output_bytes,
                                           RANDOM));
}

static int check_ecdsa(void)
{
    return !mbedtls_ecdsa_read_signature(&pair, message, SIGNED_BYTES, output, output_bytes);
}

static void set_up_rsa(void)
{
    seed();
    mbedtls_pk_init(&rsa_key);
    REQUIRE(!mbedtls_pk_parse_key(&rsa_key, key, key_bytes, NULL, 0));
}

static void rsa(void)
{
    REQUIRE(!mbedtls_pk_sign(&rsa_key, MBEDTLS_MD_SHA256, message, SIGNED_BYTES, output, &output_bytes, RANDOM));
    fold(output, 256);
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {
        {"aes-gcm", 16, set_up_aes_gcm, aes_gcm, NULL},
        {"base64", BASE64_BYTES, NULL, base64, NULL},
        {"chacha20-poly1305", 32, set_up_chacha20_poly1305, chacha20_poly1305, NULL},
        {"x25519", 32, set_up_x25519, x25519, NULL},
        {"ecdsa", 32, set_up_ecdsa, ecdsa, check_ecdsa},
        {"rsa", 1, set_up_rsa, rsa, NULL},
    };
    return run_named(argc, argv, targets, LENGTH(targets));
}
