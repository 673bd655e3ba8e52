// build: cc -O2
// A timer interrupts string instructions and pushf, and a handler that leaves finds every byte whole.
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
#include <unistd.h>

static char zeros[1 << 20];
static sigjmp_buf escape;

static void leave(int signal) { siglongjmp(escape, 1); }

int main(void)
{
    int file = open("/dev/zero", O_RDONLY);
    static long garbage, round;
    signal(SIGALRM, leave);
    for (; round < 40; round++) {
        /* What is read is masked, so clearing it changes both data and masks. */
        garbage += read(file, zeros, sizeof zeros) != sizeof zeros;
        if (!sigsetjmp(escape, 1)) {
            setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 100 + 5 * round}, NULL);
            for (;;) {
                char *at = zeros;
                long count = round % 2 ? sizeof zeros / 8 : 0;
                __asm__ volatile("rep stosq" : "+D"(at), "+c"(count) : "a"(0L) : "memory");
                __asm__ volatile("sub $128, %%rsp; pushf; popf; add $128, %%rsp" ::: "cc");
            }
        }
        for (unsigned long at = 0; at < sizeof zeros; at++)
            garbage += ((volatile char *)zeros)[at] != 0;
    }
    printf("garbage %ld\n", garbage);
}
