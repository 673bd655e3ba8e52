// cc: -ltomcrypt
#include "frame.h"
#include <tomcrypt.h>

/* This key schedule also derives the keys for decryption. */
static void aes(const uint8_t *key)
{
    symmetric_key schedule;
    uint8_t block[16];
    REQUIRE(aes_setup(key, 16, 0, &schedule) == CRYPT_OK);
    REQUIRE(aes_ecb_encrypt(message, block, &schedule) == CRYPT_OK);
    fold(block, sizeof block);
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {{.name = "aes", .secret_bytes = 16, .operate = aes}};
    return run_mode(argc, argv, targets, LENGTH(targets));
}
