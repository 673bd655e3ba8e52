// cc: -lmbedcrypto
#include "case.h"
#include <mbedtls/ecp.h>

static void operate(void)
{
    mbedtls_ecp_keypair pair;
    uint8_t public_key[32];
    mbedtls_ecp_keypair_init(&pair);
    REQUIRE(!mbedtls_ecp_read_key(MBEDTLS_ECP_DP_CURVE25519, &pair, key, 32));
    REQUIRE(!mbedtls_ecp_mul(&pair.grp, &pair.Q, &pair.d, &pair.grp.G, NULL, NULL));
    REQUIRE(!mbedtls_mpi_write_binary_le(&pair.Q.X, public_key, sizeof public_key));
    mbedtls_ecp_keypair_free(&pair);
    emit(public_key, sizeof public_key);
}
