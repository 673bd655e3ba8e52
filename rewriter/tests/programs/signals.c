// build: every kind
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/select.h>
#include <sys/time.h>
#include <unistd.h>

static volatile sig_atomic_t caught;
static int ends[2];

static void count(int signal) { caught++; }
static void nest(int signal) { raise(SIGUSR1), caught += 10; }
static void feed(int signal) { caught += write(ends[1], "x", 1); }
static void note(int signal, siginfo_t *info, void *context) { caught = info->si_value.sival_int; }

static void alarm_soon(void (*handler)(int), int flags)
{
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 20000}, NULL);
}

int main(void)
{
    signal(SIGUSR1, count);
    signal(SIGUSR2, nest);
    raise(SIGUSR2);
    printf("nested %d\n", caught);

    char byte;
    printf("%d", pipe(ends));
    alarm_soon(feed, SA_RESTART);
    printf(" restarted %zd\n", read(ends[0], &byte, 1));
    alarm_soon(count, 0);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 20000, .it_interval.tv_usec = 20000}, NULL);
    printf("interrupted %zd", read(ends[0], &byte, 1));
    printf(" %s\n", strerror(errno));
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);

    sigset_t all, none, now;
    sigfillset(&all);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &all, NULL);
    caught = 0;
    raise(SIGUSR1);
    printf("blocked %d", caught);
    sigsuspend(&none);
    raise(SIGUSR1);
    printf(" suspended %d", caught);
    pselect(0, NULL, NULL, NULL, NULL, &none);
    sigprocmask(SIG_SETMASK, &none, &now);
    printf(" selected %d, mask %d %d\n", caught, sigismember(&now, SIGUSR1), sigismember(&now, SIGSEGV));

    struct sigaction once = {.sa_sigaction = note, .sa_flags = SA_SIGINFO | SA_RESETHAND};
    sigaction(SIGTERM, &once, NULL);
    sigqueue(getpid(), SIGTERM, (union sigval){.sival_int = 77});
    printf("queued %d\n", caught);
    fflush(stdout);
    raise(SIGTERM);
}
