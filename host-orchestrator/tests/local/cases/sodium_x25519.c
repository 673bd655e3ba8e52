// cc: -lsodium
#include "case.h"
#include <sodium.h>

static void operate(void)
{
    uint8_t shared[32];
    REQUIRE(sodium_init() >= 0);
    REQUIRE(!crypto_scalarmult(shared, key, message));
    emit(shared, sizeof shared);
}
