// build: cc -O2
// A process that shares memory is stopped, and later killed, while it has the turn.
#include "show.h"

int main(void)
{
    volatile long *count = anonymous(PAGE, READ_WRITE, MAP_SHARED);
    pid_t spinner = MUST(fork());
    while (spinner == 0)
        ++*count;
    for (int round = 0; round < 2; round++) {
        for (long seen = *count; *count == seen;) {}
        /* The sender shares nothing, so it acts while the spinner runs and this process sleeps. */
        if (MUST(fork()) == 0) {
            munmap((void *)count, PAGE);
            if (fork() == 0)
                usleep(50000), kill(spinner, round ? SIGKILL : SIGSTOP);
            _exit(0);
        }
        siginfo_t info;
        MUST(waitid(P_PID, spinner, &info, WEXITED | WSTOPPED | WNOWAIT));
        SHOW(info.si_status);
        kill(spinner, SIGCONT);
    }
}
