// cc: -lcrypto
/* The EVP interface picks AES-NI. This older one always runs the code that looks up an S-box. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include "frame.h"
#include <openssl/aes.h>

static void aes(const uint8_t *key)
{
    AES_KEY schedule;
    uint8_t block[16];
    REQUIRE(!AES_set_encrypt_key(key, 128, &schedule));
    AES_encrypt(message, block, &schedule);
    fold(block, sizeof block);
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {{.name = "aes", .secret_bytes = 16, .operate = aes}};
    return run_mode(argc, argv, targets, LENGTH(targets));
}
