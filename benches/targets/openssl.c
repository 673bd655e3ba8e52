// cc: -lcrypto
#include "target.h"
#include <openssl/evp.h>

static EVP_PKEY_CTX *context;
static size_t output_bytes;

static void use_key(EVP_PKEY *private_key)
{
    REQUIRE(private_key && (context = EVP_PKEY_CTX_new(private_key, NULL)));
}

static void set_up_x25519(void)
{
    use_key(EVP_PKEY_new_raw_private_key(EVP_PKEY_X25519, NULL, key, 32));
    EVP_PKEY *peer = EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, NULL, x25519_peer, sizeof x25519_peer);
    REQUIRE(peer && EVP_PKEY_derive_init(context) > 0 && EVP_PKEY_derive_set_peer(context, peer) > 0);
}

static void x25519(void)
{
    output_bytes = sizeof output;
    REQUIRE(EVP_PKEY_derive(context, output, &output_bytes) > 0);
    fold(output, 32);
}

static void set_up_ecdsa(void)
{
    /* RFC 5915's ECPrivateKey on P-256, from which OpenSSL derives the public key. */
    static const uint8_t before[] = {0x30, 0x31, 0x02, 0x01, 0x01, 0x04, 0x20};
    static const uint8_t after[] = {0xa0, 0x0a, 0x06, 0x08, 0x2a, 0x86, 0x48, 0xce, 0x3d, 0x03, 0x01, 0x07};
    uint8_t encoded[sizeof before + 32 + sizeof after];
    memcpy(encoded, before, sizeof before);
    memcpy(encoded + sizeof before, key, 32);
    memcpy(encoded + sizeof before + 32, after, sizeof after);
    const uint8_t *cursor = encoded;
    use_key(d2i_PrivateKey(EVP_PKEY_EC, NULL, &cursor, sizeof encoded));
    REQUIRE(EVP_PKEY_sign_init(context) > 0);
}

static void ecdsa(void)
{
    output_bytes = sizeof output;
    REQUIRE(EVP_PKEY_sign(context, output, &output_bytes, message, SIGNED_BYTES) > 0);
}

static int check_ecdsa(void)
{
    return EVP_PKEY_verify_init(context) > 0 &&
           EVP_PKEY_verify(context, output, output_bytes, message, SIGNED_BYTES) == 1;
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {
        {"x25519", 32, set_up_x25519, x25519, NULL},
        {"ecdsa", 32, set_up_ecdsa, ecdsa, check_ecdsa},
    };
    return run_named(argc, argv, targets, LENGTH(targets));
}
