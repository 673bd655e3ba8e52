// cc: -lsodium
#include "case.h"
#include <sodium.h>

static void operate(void)
{
    static const uint8_t nonce[12];
    uint8_t sealed[MESSAGE_BYTES + 16];
    REQUIRE(sodium_init() >= 0);
    crypto_aead_chacha20poly1305_ietf_encrypt(sealed, NULL, message, sizeof message, NULL, 0, NULL,
                                              nonce, key);
    emit(sealed, sizeof sealed);
    REQUIRE(crypto_aead_aes256gcm_is_available());
    crypto_aead_aes256gcm_encrypt(sealed, NULL, message, sizeof message, NULL, 0, NULL, nonce, key);
    emit(sealed, sizeof sealed);
}
