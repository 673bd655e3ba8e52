// build: cc -O2
// Calls move buffers of every length and alignment, and leave the bytes beside them alone. Secret input takes a
// fresh mask on each granule. The control is the original, whose memory repeats.
#include "show.h"
#include <poll.h>
#include <sched.h>
#include <sys/time.h>
#include <time.h>

enum { ROOM = 256, LONGEST = 140, GRANULE = 8 };

static _Alignas(64) unsigned char buffer[ROOM], before[ROOM], pattern[ROOM];
static int source, memory, ends[2];

static int changed_outside(int start, int length)
{
    return memcmp(buffer, before, start) || memcmp(buffer + start + length, before + start + length, ROOM - start - length);
}

static void mask_all_anew(void)
{
    MUST(pread(source, buffer, ROOM, 1000));
}

/* How many granules are stored as they were when the same input came last. */
static int repeats_of_input(int start, int length)
{
    unsigned char stored[2][ROOM];
    for (int round = 0; round < 2; round++) {
        MUST(pread(source, buffer + start, length, 0));
        /* The original has no masks, and gets an error. */
        unsigned char masks[ROOM] = {0};
        pread(memory, masks, ROOM, (long)buffer + atol(getenv("SHADOW_BASE")));
        for (int at = 0; at < ROOM; at++)
            stored[round][at] = buffer[at] ^ masks[at];
    }
    int repeats = 0;
    for (int at = start / GRANULE * GRANULE; length && at < start + length; at += GRANULE)
        repeats += !memcmp(stored[0] + at, stored[1] + at, GRANULE);
    return repeats;
}

static void buffers(int is_hardened)
{
    long wrong = 0, repeats = 0;
    for (int start = 0; start <= 32; start++)
        for (int length = 1; length <= LONGEST; length++) {
            unsigned char copy[ROOM];
            mask_all_anew();
            repeats += repeats_of_input(start, length);
            wrong += memcmp(buffer + start, pattern, length) || changed_outside(start, length);
            MUST(write(ends[1], buffer + start, length));
            wrong += read(ends[0], copy, ROOM) != length || memcmp(copy, pattern, length);

            /* What the kernel writes here is public, and replaces the masks. */
            mask_all_anew();
            wrong += readlink("link", (char *)buffer + start, length) != length;
            wrong += memcmp(buffer + start, pattern, length) || changed_outside(start, length);
        }
    SHOW(wrong);
    SHOW((repeats == 0) == is_hardened);
}

static void changes_in_place(void)
{
    struct pollfd polled[21];
    for (int ready = 0; ready < 21; ready++) {
        for (int at = 0; at < 21; at++)
            polled[at] = (struct pollfd){ends[at == ready], POLLIN | POLLOUT};
        MUST(write(ends[1], polled, sizeof polled) + read(ends[0], polled, sizeof polled));
        SAY("%d:", poll(polled, 21, 0));
        for (int at = 0; at < 21; at++)
            SAY("%x", polled[at].revents);
        SAY("\n");
    }
}

static void clocks(void)
{
    mask_all_anew();
    SHOW(syscall(SYS_clock_gettime, 12345, buffer) + changed_outside(0, 0));
    SHOW(syscall(SYS_clock_gettime, CLOCK_REALTIME, NULL));
    SHOW(syscall(SYS_clock_gettime, CLOCK_REALTIME, 8));
    SHOW(syscall(SYS_clock_getres, CLOCK_REALTIME, NULL));
    SHOW(syscall(SYS_getcpu, NULL, buffer + 8, NULL) + changed_outside(8, 4));
    SHOW(syscall(SYS_time, buffer + 8) == *(time_t *)(buffer + 8) && !changed_outside(8, 8));
    SHOW(syscall(SYS_gettimeofday, buffer + 8, NULL) + changed_outside(8, 16));
    SHOW(labs(*(time_t *)(buffer + 8) - time(NULL)) < 1000);
    SHOW(syscall(SYS_clock_gettime, CLOCK_PROCESS_CPUTIME_ID, buffer + 8) + changed_outside(8, 16));
    SHOW(*(time_t *)(buffer + 8) < 1000);
}

int main(int count, char **arguments)
{
    source = MUST(open("/usr/include/stdio.h", O_RDONLY)), memory = MUST(open("/proc/self/mem", O_RDONLY));
    MUST(pipe(ends));
    MUST(pread(source, pattern, LONGEST, 0) + pread(source, before, ROOM, 1000));
    unlink("link");
    MUST(symlink((char *)pattern, "link"));
    buffers((unsigned long)&count >> 40 == 0);
    changes_in_place();
    clocks();
}
