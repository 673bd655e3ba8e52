#include "case.h"

/* Each byte is alone in its block, so only its own mask can keep the block from repeating. */
static volatile struct {
    _Alignas(16) uint8_t byte;
} left, right;

static void operate(void)
{
    left.byte = message[0];
    right.byte = ~message[0];
    for (int index = 0; index < 8 * KEY_BYTES; index++) {
        uint8_t mask = -(key[index / 8] >> index % 8 & 1);
        uint8_t difference = mask & (left.byte ^ right.byte);
        left.byte ^= difference;
        right.byte ^= difference;
    }
    uint8_t result[] = {left.byte, right.byte};
    emit(result, sizeof result);
}
