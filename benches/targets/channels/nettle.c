// cc: -lnettle
#include "frame.h"
#include <nettle/aes.h>

/* What aes128_encrypt runs on a processor without AES-NI. NETTLE_FAT_OVERRIDE would select it too,
 * but a run that lacked the variable would quietly measure other code. */
void _nettle_aes128_encrypt_c(const struct aes128_ctx *context, size_t length, uint8_t *to, const uint8_t *from);

static void aes(const uint8_t *key)
{
    struct aes128_ctx context;
    uint8_t block[AES_BLOCK_SIZE];
    aes128_set_encrypt_key(&context, key);
    _nettle_aes128_encrypt_c(&context, sizeof block, block, message);
    fold(block, sizeof block);
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {{.name = "aes", .secret_bytes = 16, .operate = aes}};
    return run_mode(argc, argv, targets, LENGTH(targets));
}
