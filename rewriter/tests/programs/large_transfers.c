// build: cc -O2
// One call moves as much as it does for the original.
#include "show.h"

int main(void)
{
    long length = 600 << 20;
    char *bytes = anonymous(3L << 30, READ_WRITE, MAP_PRIVATE | MAP_NORESERVE);
    int file = MUST(memfd_create("large", 0));
    strcpy(bytes + length - 8, "the end");
    SHOW(write(file, bytes, length));
    SHOW(pread(file, bytes + 3, 3L << 30, 0));
    SAY("%s\n", bytes + length - 5);
    SHOW(write(open("/dev/null", O_WRONLY), bytes, 3L << 30));
}
