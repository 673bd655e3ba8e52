/* sources variable|file|once NAME: draws a salt, and stores the bits of a secret one by one, or a byte once. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

static _Alignas(16) volatile unsigned long salt[2], slot[2];

__attribute__((noipa)) static void store_bits(const char *secret)
{
    for (int bit = 0; bit < 128; bit++)
        slot[0] = secret[bit / 8] >> bit % 8 & 1;
}

__attribute__((noipa)) static void store_once(const char *secret)
{
    slot[0] = secret[0];
}

int main(int argc, char **argv)
{
    static char contents[16];
    unsigned long drawn;
    if (argc != 3 || getrandom(&drawn, sizeof drawn, 0) != sizeof drawn)
        return 3;
    salt[0] = drawn;
    if (!strcmp(argv[1], "variable"))
        store_bits(getenv(argv[2]));
    else if (!strcmp(argv[1], "once"))
        store_once(getenv(argv[2]));
    else if (read(open(argv[2], O_RDONLY), contents, sizeof contents) == sizeof contents)
        store_bits(contents);
    return 0;
}
