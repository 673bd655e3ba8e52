// build: cc -O2
// Large public input lands on secrets and beside them, and large output comes from beside them.
#include "show.h"

enum { SIZE = 3 << 20 };

static unsigned long sum(const unsigned char *bytes, long length)
{
    unsigned long sum = 0;
    for (long at = 0; at < length; at++)
        sum = sum * 31 + bytes[at];
    return sum;
}

int main(void)
{
    int zeros = MUST(open("/dev/zero", O_RDONLY)), file = MUST(memfd_create("public", 0));
    unsigned char *source = (unsigned char *)anonymous(SIZE, READ_WRITE, MAP_PRIVATE);
    unsigned char *bytes = (unsigned char *)anonymous(SIZE + 4096, READ_WRITE, MAP_PRIVATE);
    MUST(munmap(bytes + SIZE, 4096));
    for (long at = 0; at < SIZE; at++)
        source[at] = at * 7 + (at >> 11);
    SHOW(write(file, source + 1, SIZE - 1));

    /* The last two end early, with the file. */
    const long cases[][3] = {{0, 16384, 0}, {3, 20001, 5}, {4091, 2500003, 1}, {5, 20000, SIZE - 3},
                             {8, 20000, SIZE - 17001}};
    for (int number = 0; number < 5; number++) {
        const long *one = cases[number];
        SHOW(read(zeros, bytes, SIZE));
        long count = SHOW(pread(file, bytes + one[0], one[1], one[2]));
        SAY("%lx\n", sum(bytes, SIZE));

        int copy = MUST(memfd_create("copy", 0));
        SHOW(pwrite(copy, bytes + one[0], count, 0));
        SHOW(pread(copy, source, SIZE, 0));
        SAY("%lx\n", sum(source, count));
        close(copy);
    }
    SHOW(pread(file, bytes + SIZE, 20000, 0));
    SHOW(write(file, bytes + SIZE, 20000));
}
