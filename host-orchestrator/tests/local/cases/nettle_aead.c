// cc: -lnettle
#include "case.h"
#include <nettle/nettle-meta.h>

static void seal(const struct nettle_aead *aead)
{
    static const uint8_t nonce[16];
    uint8_t sealed[MESSAGE_BYTES + 16];
    void *context = malloc(aead->context_size);
    REQUIRE(context);
    aead->set_encrypt_key(context, key);
    aead->set_nonce(context, nonce);
    aead->encrypt(context, sizeof message, sealed, message);
    aead->digest(context, 16, sealed + MESSAGE_BYTES);
    free(context);
    emit(sealed, sizeof sealed);
}

static void operate(void)
{
    seal(&nettle_gcm_aes128);
    seal(&nettle_chacha_poly1305);
}
