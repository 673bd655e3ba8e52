// cc: -lcrypto
#include "target.h"
#include <openssl/evp.h>

static EVP_PKEY_CTX *context;
static EVP_CIPHER_CTX *cipher;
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

static void sign(void)
{
    output_bytes = sizeof output;
    REQUIRE(EVP_PKEY_sign(context, output, &output_bytes, message, SIGNED_BYTES) > 0);
}

static int check_ecdsa(void)
{
    return EVP_PKEY_verify_init(context) > 0 &&
           EVP_PKEY_verify(context, output, output_bytes, message, SIGNED_BYTES) == 1;
}

static void set_up_rsa(void)
{
    const uint8_t *cursor = key;
    use_key(d2i_PrivateKey(EVP_PKEY_RSA, NULL, &cursor, key_bytes));
    REQUIRE(EVP_PKEY_sign_init(context) > 0 && EVP_PKEY_CTX_set_signature_md(context, EVP_sha256()) > 0);
}

static void rsa(void)
{
    sign();
    fold(output, 256);
}

static void set_up_cipher(const EVP_CIPHER *kind)
{
    REQUIRE((cipher = EVP_CIPHER_CTX_new()) && EVP_EncryptInit_ex(cipher, kind, NULL, key, NULL));
}

static void seal(int bytes)
{
    int written;
    REQUIRE(EVP_EncryptInit_ex(cipher, NULL, NULL, NULL, message));
    REQUIRE(EVP_EncryptUpdate(cipher, output, &written, message, bytes) && EVP_EncryptFinal_ex(cipher, tag, &written));
    REQUIRE(EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, sizeof tag, tag));
    fold(tag, sizeof tag);
}

static void set_up_aes_gcm(void)
{
    set_up_cipher(EVP_aes_128_gcm());
}

static void aes_gcm(void)
{
    seal(GCM_BYTES);
}

static void set_up_chacha20_poly1305(void)
{
    set_up_cipher(EVP_chacha20_poly1305());
}

static void chacha20_poly1305(void)
{
    seal(CHACHA_BYTES);
}

int main(int argc, char **argv)
{
    static const struct target targets[] = {
        {"x25519", 32, set_up_x25519, x25519, NULL},
        {"ecdsa", 32, set_up_ecdsa, sign, check_ecdsa},
        {"rsa", 1, set_up_rsa, rsa, NULL},
        {"aes-gcm", 16, set_up_aes_gcm, aes_gcm, NULL},
        {"chacha20-poly1305", 32, set_up_chacha20_poly1305, chacha20_poly1305, NULL},
    };
    return run_named(argc, argv, targets, LENGTH(targets));
}
