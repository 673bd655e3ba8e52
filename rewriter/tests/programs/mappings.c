// build: every kind
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, READ_WRITE = PROT_READ | PROT_WRITE };

static unsigned long digest(const volatile char *bytes, size_t length)
{
    unsigned long hash = 0;
    for (size_t at = 0; at < length; at++)
        hash = hash * 31 + bytes[at];
    return hash;
}

/* The file is a secret, so it is masked as it enters. */
static void fill(char *bytes, size_t length)
{
    int file = open("/usr/include/stdio.h", O_RDONLY);
    if (read(file, bytes, length) != (ssize_t)length)
        abort();
    close(file);
}

int main(void)
{
    char *private = mmap(NULL, 2 * PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fill(private, 2 * PAGE);
    for (size_t pages = 2; pages < 2000; pages *= 3) {
        private = mremap(private, pages * PAGE, 3 * pages * PAGE, MREMAP_MAYMOVE);
        private[3 * pages * PAGE - 1] = 9;
        printf("grown %lx\n", digest(private, 3 * pages * PAGE));
    }
    madvise(private, PAGE, MADV_DONTNEED);
    printf("dropped %lx\n", digest(private, 2 * PAGE));
    mmap(private + PAGE, PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    printf("replaced %lx\n", digest(private, 2 * PAGE));

    char *shared = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    fflush(stdout);
    if (fork() == 0) {
        fill(shared, PAGE);
        _exit(0);
    }
    wait(NULL);
    printf("from the child %lx\n", digest(shared, PAGE));

    int file = open("mapped", O_RDWR | O_CREAT | O_TRUNC, 0600);
    if (ftruncate(file, PAGE))
        abort();
    char *mapped = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, file, 0), copy[PAGE];
    fill(mapped, 1001);
    memcpy(mapped + 1003, shared, 900);
    memset(mapped + 2001, 5, 1500);
    for (int at = 3600; at < 3700; at++)
        ((volatile char *)mapped)[at] += at;
    munmap(mapped, PAGE);
    printf("in the file %lx\n", digest(copy, pread(file, copy, PAGE, 0)));

    char *blocks[64];
    for (int index = 0; index < 64; index++)
        fill(blocks[index] = malloc(20000 + 5000 * index), 20000);
    for (int index = 63; index >= 0; index--)
        free(blocks[index]);
    printf("fresh %lx\n", digest(calloc(1, 100000), 100000));
}
