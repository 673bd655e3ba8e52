// cc: -lsodium
/* Guarded allocations map, protect and unmap pages, and reuse the gaps. */
#include "case.h"
#include <sodium.h>

static void operate(void)
{
    uint8_t tag[crypto_auth_BYTES];
    REQUIRE(sodium_init() >= 0);
    uint8_t *guarded = sodium_malloc(sizeof key);
    REQUIRE(guarded);
    memcpy(guarded, key, sizeof key);
    REQUIRE(sodium_mprotect_readonly(guarded) == 0);
    crypto_auth(tag, message, sizeof message, guarded);
    emit(tag, sizeof tag);
    sodium_free(guarded);
}
