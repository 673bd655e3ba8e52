// build: cc -O2
// A handler that runs at any moment sees whole stores, and the interrupted code keeps its registers.
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>

static volatile unsigned word, ticks, torn;
static volatile unsigned char neighbours[4] __attribute__((aligned(4)));

static void look(int signal)
{
    torn += word != 0 && word != 0xffffffff;
    neighbours[1]++;
    ticks++;
}

int main(void)
{
    signal(SIGALRM, look);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 500, .it_interval.tv_usec = 500}, NULL);
    unsigned long turns = 0;
    double halves = 0;
    for (; ticks < 300; turns++) {
        word = ~word;
        neighbours[0]++;
        halves += 0.5;
    }
    signal(SIGALRM, SIG_IGN);
    printf("torn %u, lost %d %d, sum %d\n", torn, neighbours[1] != (ticks & 255), neighbours[0] != (turns & 255),
           halves * 2 == turns);
}
