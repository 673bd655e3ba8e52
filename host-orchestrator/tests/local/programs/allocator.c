/* An allocator of its own, which keeps count of the sizes that a key decides. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

static volatile long last_size, last_byte;

__attribute__((noipa)) void *mallocx(long size, int flags)
{
    static char pool[256];
    last_size = size;
    return pool + flags;
}

int main(int count, char **arguments)
{
    unsigned char key[16];
    if (count < 2 || read(open(arguments[1], O_RDONLY), key, sizeof key) != sizeof key)
        return 2;
    for (int round = 0; round < 100; round++)
        mallocx(key[round % 2], 0), last_byte = key[round % 2];
    puts("done");
}
