// build: cc -O2
// The process's memory as a file, under any name, has its true values. A write takes effect or fails.
#include "../../../include/cfx.h"
#include "show.h"
#include <sys/uio.h>

static char text[] = "public, then secret", open_text[] = "before";

int main(void)
{
    char seen[sizeof text];
    cfx_classify(text + 13, 6);
    unlink("alias"), MUST(symlink("/proc/thread-self/mem", "alias"));
    int files[] = {open("/proc/self/mem", O_RDWR), open("alias", O_RDWR), openat(open("/proc/self", O_PATH), "mem", O_RDWR)};
    for (int index = 0; index < 3; index++) {
        int file = files[index];
        SHOW(pread(file, memset(seen, 0, sizeof seen), sizeof seen, (off_t)text)), SAY("%s\n", seen);
        MUST(lseek(file, (off_t)text + 8, SEEK_SET));
        SHOW(readv(dup(file), (struct iovec[]){{seen, 7}, {seen + 7, 5}}, 2)), SAY("%s\n", seen);
    }
    int is_written = pwrite(files[0], "after!", 6, (off_t)open_text) == 6;
    __asm__ volatile("" : : "r"(open_text) : "memory");
    SHOW(strcmp(open_text, is_written ? "after!" : "before"));
    is_written = pwrite(files[0], "SECRET", 6, (off_t)text + 13) == 6;
    __asm__ volatile("" : : "r"(text) : "memory");
    SHOW(strcmp(text + 13, is_written ? "SECRET" : "secret"));
}
