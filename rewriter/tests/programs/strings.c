// build: cc -O2
// Repeated copies and fills that overlap, go backward, meet some masks, and run into a page that faults.
#include "show.h"
#include <setjmp.h>

static char *page;
static sigjmp_buf escape;

static void leave(int signal) { siglongjmp(escape, 1); }

#define RUN(instruction) \
    __asm__ volatile("test %4, %4; jz 1f; std; 1: rep " instruction "; cld" \
                     : "+D"(to), "+S"(from), "+c"(count) : "a"(0x1122334455667788), "r"(is_backward) : "memory", "cc")

static long run(int kind, char *to, char *from, long count, int is_backward)
{
    switch (kind) {
    case 0: RUN("movsb"); break;
    case 1: RUN("movsw"); break;
    case 2: RUN("movsl"); break;
    case 3: RUN("movsq"); break;
    case 4: RUN("stosb"); break;
    case 5: RUN("stosw"); break;
    case 6: RUN("stosl"); break;
    case 7: RUN("stosq"); break;
    }
    return (to - page) * 10000 + (from - page) + count;
}

/* The source is a secret, so this leaves masked and unmasked stretches. */
static void reset(int source)
{
    for (int at = 0; at < 2 * PAGE / 8; at++)
        ((volatile long *)page)[at] = at * 0x0123456789abcdef;
    for (int at = 50; at < 2 * PAGE - 100; at += 333)
        MUST(pread(source, page + at, 77, at));
}

static unsigned long digest(unsigned long hash)
{
    for (int at = 0; at < 2 * PAGE / 8; at++)
        hash = hash * 31 + ((volatile long *)page)[at];
    return hash;
}

int main(void)
{
    int source = MUST(open("/usr/include/stdio.h", O_RDONLY));
    page = anonymous(3 * PAGE, READ_WRITE, MAP_PRIVATE);
    MUST(mprotect(page + 2 * PAGE, PAGE, PROT_NONE));
    signal(SIGSEGV, leave);
    static int kind, left;
    for (; kind < 8; kind++) {
        static unsigned long hash;
        for (int distance = -18; distance <= 18; distance++)
            for (int is_backward = 0; is_backward < 2; is_backward++) {
                reset(source);
                hash = digest(hash + run(kind, page + PAGE - 100 + distance, page + PAGE - 100, 300 + distance, is_backward));
            }
        for (left = 0; left < 40; left++) {
            char *near_end = page + 2 * PAGE - (left / 2 + 30 << kind % 4);
            reset(source);
            if (!sigsetjmp(escape, 1))
                left % 2 ? run(kind, near_end, page, 99, 0) : run(kind, page, near_end, 99, 0);
            hash = digest(hash);
        }
        SAY("%d: %lx\n", kind, hash);
    }
}
