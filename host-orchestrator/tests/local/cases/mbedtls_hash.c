// cc: -lmbedcrypto
#include "case.h"
#include <mbedtls/md.h>
#include <mbedtls/sha512.h>

static void operate(void)
{
    uint8_t digest[64];
    REQUIRE(!mbedtls_sha512_ret(key, sizeof key, digest, 0));
    emit(digest, 64);
    const mbedtls_md_info_t *sha256 = mbedtls_md_info_from_type(MBEDTLS_MD_SHA256);
    REQUIRE(!mbedtls_md_hmac(sha256, key, sizeof key, message, sizeof message, digest));
    emit(digest, 32);
}
