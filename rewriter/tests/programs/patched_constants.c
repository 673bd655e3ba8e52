// build: cc -O2
// build: cc -O2 -no-pie -fno-pie
// build: musl-gcc -O2 -static
// Constants that the program makes writable, or maps over, are stored without masks.
#include "show.h"

__asm__(".section .rodata; .balign 4096; table: .fill 1024, 8, 3; .text");
extern long table[1024] __attribute__((visibility("hidden")));
static volatile long seed = 0x1234567;

static __attribute__((noinline)) void check(const char *what)
{
    long sum = 0, stored[1024];
    for (int round = 0; round < 1000; round++) {
        __asm__ volatile("" ::: "memory");
        sum = sum * 31 + table[1] + table[600];
    }
    MUST(pread(MUST(open("/proc/self/mem", O_RDONLY)), stored, sizeof stored, (long)table));
    SAY("%s: %lx, and memory differs by %d\n", what, sum, memcmp(stored, table, sizeof stored));
}

static void patch(void)
{
    table[1] = ++seed, ((volatile char *)table)[8 * 600 + 1] = seed;
    check("stored");
    MUST(read(MUST(open("/usr/include/stdio.h", O_RDONLY)), table, 6000));
    check("read");
    char copy[1000];
    memcpy(copy, table, seed % 100 + 800);
    memcpy(table + 590, copy, seed % 100 + 800);
    check("copied");
}

int main(void)
{
    check("at first");
    MUST(mprotect(table, sizeof table, READ_WRITE));
    patch();
    MUST(mprotect(table, sizeof table, PROT_READ));
    check("protected again");
    MUST(mmap(table, sizeof table, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
    patch();
    MUST(madvise(table, sizeof table, MADV_DONTNEED));
    check("dropped");
}
