/* ladder KEY_FILE: prints 3^key modulo 2^61 - 1, by a Montgomery ladder.
 *
 * No branch and no address depends on the key. Still, a conditional swap that does not swap writes
 * back the bytes that were there, and the block's ciphertext stays the same.
 *
 * If LADDER_STEP_FD names a socket, the ladder sends the address of its state there, and waits for a
 * byte before and after each swap. That stands in for a hypervisor that single-steps a guest.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { KEY_BYTES = 32 };
static const uint64_t MODULUS = (UINT64_C(1) << 61) - 1;

static _Alignas(16) volatile uint64_t state[2] = {1, 3};
static int step_socket = -1;

static void wait_for_observer(void)
{
    uint64_t address = (uintptr_t)state;
    char go;
    if (write(step_socket, &address, sizeof address) > 0 && read(step_socket, &go, 1) != 1)
        exit(1);
}

static uint64_t fold(unsigned __int128 value)
{
    return (uint64_t)(value & MODULUS) + (uint64_t)(value >> 61);
}

static uint64_t multiply(uint64_t a, uint64_t b)
{
    return fold(fold((unsigned __int128)a * b));
}

static void conditional_swap(uint64_t bit)
{
    uint64_t difference = -bit & (state[0] ^ state[1]);
    state[0] ^= difference;
    state[1] ^= difference;
}

int main(int argc, char **argv)
{
    uint8_t key[KEY_BYTES];
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!file || fread(key, 1, sizeof key, file) != sizeof key) {
        fprintf(stderr, "usage: ladder KEY_FILE (of %d bytes)\n", KEY_BYTES);
        return 2;
    }
    const char *socket_number = getenv("LADDER_STEP_FD");
    if (socket_number)
        step_socket = atoi(socket_number);

    for (int index = 0; index < 8 * KEY_BYTES; index++) {
        uint64_t bit = key[index / 8] >> (7 - index % 8) & 1;
        wait_for_observer();
        conditional_swap(bit);
        wait_for_observer();
        state[1] = multiply(state[0], state[1]);
        state[0] = multiply(state[0], state[0]);
        conditional_swap(bit);
    }
    printf("%016" PRIx64 "\n", state[0] % MODULUS);
    return 0;
}
