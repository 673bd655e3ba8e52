// build: cc -O2
// build: musl-gcc -O2 -static
// Heaps of several GiB, sparsely used, and the corners of mremap and madvise.
#include "show.h"

#define GIB (1L << 30)

static char *wiped, *kept;

static void look(void) { SAY("the child sees %d and %d\n", wiped[9], kept[9]); }

static long sum(const volatile char *bytes, long length, long step)
{
    long total = 0;
    for (long at = 0; at < length; at += step)
        total = total * 3 + bytes[at];
    return total;
}

int main(void)
{
    long step = GIB / 64 + 1;
    char *heap = anonymous(3 * GIB, READ_WRITE, MAP_PRIVATE | MAP_NORESERVE);
    for (long at = 0; at < 3 * GIB; at += step)
        heap[at] = at;
    heap = (char *)MUST(mremap(heap, 3 * GIB, 9 * GIB, MREMAP_MAYMOVE));
    heap[500 * step] = 5;
    SHOW(sum(heap, 9 * GIB, step));
    SHOW(mremap(heap, 9 * GIB, GIB, 0) == heap);
    SHOW(mremap(heap, GIB, 2 * GIB, 0) == heap);
    SHOW(sum(heap, 2 * GIB, step));

    // Wherever the mappings start, less than this lies above them.
    char *reserved = anonymous(PAGE, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE);
    SHOW(munmap((char *)MUST(mremap(reserved, PAGE, 200 * GIB, MREMAP_MAYMOVE)), 200 * GIB));

    char *start = (char *)syscall(SYS_brk, 0), *end = start;
    for (int part = 0; part < 10; part++)
        end = (char *)syscall(SYS_brk, end + GIB / 2), end[-1] = part;
    SHOW(sum(start + GIB / 2 - 1, 9 * GIB / 2, GIB / 2));
    SHOW(syscall(SYS_brk, start) == (long)start);

    char *pages = memset(anonymous(5 * PAGE, READ_WRITE, MAP_PRIVATE), 1, 5 * PAGE);
    munmap(pages + PAGE, PAGE);
    SHOW(madvise(pages, 3 * PAGE, MADV_DONTNEED));
    SHOW(sum(pages, PAGE, 1) + sum(pages + 2 * PAGE, 2 * PAGE, 1));
    SHOW(mremap(pages + 3 * PAGE, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, pages + PAGE) == pages + PAGE);
    SHOW(sum(pages, 3 * PAGE, 1));
    wiped = pages + PAGE, kept = pages + 4 * PAGE;
    SHOW(madvise(wiped, PAGE, MADV_WIPEONFORK));
    APART(look);

    char *shared = memset(anonymous(2 * PAGE, READ_WRITE, MAP_SHARED), 2, 2 * PAGE);
    char *alias = (char *)MUST(mremap(shared, 0, 2 * PAGE, MREMAP_MAYMOVE));
    shared[PAGE + 1] = 3;
    SHOW(madvise(shared, PAGE, MADV_REMOVE));
    SHOW(sum(alias, 2 * PAGE, 1));
}
