/* period KEY_FILE [ANYTHING]: for each count on its input, stores one secret that often and prints where.
 * With a second argument it masks by itself, with a Weyl sequence of 32 bits.
 */
#include <fcntl.h>
#include <stdint.h>
#include <unistd.h>

static _Alignas(16) volatile uint32_t slot[4];

int main(int argc, char **argv)
{
    uint32_t key, mask = 0, step = argc > 2 ? 0x9e3779b9 : 0;
    if (read(open(argv[1], O_RDONLY), &key, sizeof key) != sizeof key)
        return 3;
    for (uint64_t count, address = (uintptr_t)slot; read(0, &count, 8) == 8;) {
        while (count--)
            slot[0] = key ^ (mask += step);
        if (write(1, &address, 8) != 8)
            return 4;
    }
}
