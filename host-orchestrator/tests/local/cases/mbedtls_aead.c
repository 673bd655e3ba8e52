// cc: -lmbedcrypto
#include "case.h"
#include <mbedtls/chachapoly.h>
#include <mbedtls/gcm.h>

static void operate(void)
{
    static const uint8_t nonce[12];
    uint8_t sealed[MESSAGE_BYTES + 16], *tag = sealed + MESSAGE_BYTES;

    mbedtls_gcm_context gcm;
    mbedtls_gcm_init(&gcm);
    REQUIRE(!mbedtls_gcm_setkey(&gcm, MBEDTLS_CIPHER_ID_AES, key, 128));
    REQUIRE(!mbedtls_gcm_crypt_and_tag(&gcm, MBEDTLS_GCM_ENCRYPT, sizeof message, nonce,
                                       sizeof nonce, NULL, 0, message, sealed, 16, tag));
    mbedtls_gcm_free(&gcm);
    emit(sealed, sizeof sealed);

    mbedtls_chachapoly_context chacha;
    mbedtls_chachapoly_init(&chacha);
    REQUIRE(!mbedtls_chachapoly_setkey(&chacha, key));
    REQUIRE(!mbedtls_chachapoly_encrypt_and_tag(&chacha, sizeof message, nonce, NULL, 0, message,
                                                sealed, tag));
    mbedtls_chachapoly_free(&chacha);
    emit(sealed, sizeof sealed);
}
