// cc: -lmbedcrypto
#include "frame.h"
#include <mbedtls/aes.h>
#include <mbedtls/camellia.h>
#include <mbedtls/des.h>

/* The library asks this through its PLT, so the program can answer for a processor without AES-NI.
 * The key schedule then uses tables too. */
int mbedtls_aesni_has_support(unsigned int feature)
{
    (void)feature;
    return 0;
}

/* The library does that in its first key schedule. */
static void compute_aes_tables(void)
{
    mbedtls_aes_context context;
    mbedtls_aes_init(&context);
    REQUIRE(!mbedtls_aes_setkey_enc(&context, message, 128));
}

static void aes(const uint8_t *key)
{
    mbedtls_aes_context context;
    uint8_t block[16];
    mbedtls_aes_init(&context);
    REQUIRE(!mbedtls_aes_setkey_enc(&context, key, 128));
    REQUIRE(!mbedtls_internal_aes_encrypt(&context, message, block));
    fold(block, sizeof block);
}

static void des(const uint8_t *key)
{
    mbedtls_des_context context;
    uint8_t block[8];
    mbedtls_des_init(&context);
    REQUIRE(!mbedtls_des_setkey_enc(&context, key));
    REQUIRE(!mbedtls_des_crypt_ecb(&context, message, block));
    fold(block, sizeof block);
}

static void triple_des(const uint8_t *key)
{
    mbedtls_des3_context context;
    uint8_t block[8];
    mbedtls_des3_init(&context);
    REQUIRE(!mbedtls_des3_set3key_enc(&context, key));
    REQUIRE(!mbedtls_des3_crypt_ecb(&context, message, block));
    fold(block, sizeof block);
}

static void camellia(const uint8_t *key)
{
    mbedtls_camellia_context context;
    uint8_t block[16];
    mbedtls_camellia_init(&context);
    REQUIRE(!mbedtls_camellia_setkey_enc(&context, key, 128));
    REQUIRE(!mbedtls_camellia_crypt_ecb(&context, MBEDTLS_CAMELLIA_ENCRYPT, message, block));
    fold(block, sizeof block);
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {
        {.name = "aes", .secret_bytes = 16, .set_up = compute_aes_tables, .operate = aes},
        {.name = "des", .secret_bytes = 8, .operate = des},
        {.name = "3des", .secret_bytes = 24, .operate = triple_des},
        {.name = "camellia", .secret_bytes = 16, .operate = camellia},
    };
    return run_mode(argc, argv, targets, LENGTH(targets));
}
