// build: cc -O2 -fno-builtin -Wl,-z,now,-z,relro
// build: cc -O2 -fno-builtin -Wl,-z,now,-z,relro -no-pie -fno-pie
// build: musl-gcc -O2 -fno-builtin -Wl,-z,now,-z,relro
// Calls through the PLT follow every change to a word that the loader has bound and made read-only.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static long twice(long value) { return 2 * value; }
static long square(long value) { return value * value; }

static __attribute__((noinline)) long tail(long value) { return labs(value); }

static __attribute__((noinline)) void show(const char *when)
{
    printf("%s: %ld %ld\n", when, labs(-5), tail(-7));
}

/* The stub is `jmp *slot(%rip)`, perhaps after an `endbr64` and with a `bnd` prefix. */
static uintptr_t *slot_of_labs(void)
{
    const unsigned char *stub;
    __asm__("lea labs@PLT(%%rip), %0" : "=r"(stub));
    while (stub[0] != 0xff || stub[1] != 0x25)
        stub++;
    int32_t distance;
    memcpy(&distance, stub + 2, sizeof distance);
    return (uintptr_t *)(stub + 6 + distance);
}

int main(void)
{
    volatile uintptr_t *slot = slot_of_labs();
    void *page = (void *)((uintptr_t)slot & -4096);
    uintptr_t own = *slot, other = (uintptr_t)square;
    show("bound");

    printf("%d\n", mprotect(page, 4096, PROT_READ | PROT_WRITE));
    *slot = (uintptr_t)twice;
    show("writable");
    *slot = other;
    show("written again");
    *slot = (uintptr_t)twice;
    printf("%d\n", mprotect(page, 4096, PROT_READ));
    show("read-only again");

    char *copy = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(copy, page, 4096);
    memcpy(copy + ((uintptr_t)slot & 4095), &own, sizeof own);
    printf("%d\n", mremap(copy, 4096, 4096, MREMAP_MAYMOVE | MREMAP_FIXED, page) == page);
    show("replaced");

    printf("%d\n", mprotect(page, 4096, PROT_READ));
    /* With --mask-everything the word has a mask, and the write is refused. */
    int memory = open("/proc/self/mem", O_RDWR);
    long expected = pwrite(memory, &other, sizeof other, (uintptr_t)slot) == sizeof other ? 25 : 5;
    printf("forced: %d\n", labs(-5) == expected);
    return 0;
}
