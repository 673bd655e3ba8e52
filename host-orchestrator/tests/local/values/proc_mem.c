// cc: -w -pthread
/* Reads its own memory through /proc/self/mem. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    static volatile char key[64], used;
    static char text[16], peeked[16];
    if (read(open(argv[1], O_RDONLY), (char *)key, 64) != 64) return 2;
    used = key[0];
    if (argc < 3) return 0;
    if (read(open(argv[2], O_RDONLY), text, 16) != 16) return 2;
    if (pread(open("/proc/self/mem", O_RDONLY), peeked, 16, (off_t)text) != 16) return 2; /* a fault-free read, as crash handlers do */
    puts(memcmp(text, peeked, 16) ? "DIFFERENT" : "same");
}
