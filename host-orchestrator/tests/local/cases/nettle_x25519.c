// cc: -lhogweed
#include "case.h"
#include <nettle/curve25519.h>

static void operate(void)
{
    uint8_t shared[CURVE25519_SIZE];
    curve25519_mul(shared, key, message);
    emit(shared, sizeof shared);
}
