/* pin FILE: reads a PIN once, and then public requests into another buffer. It never compares them.
 * pin PROGRAM ARG...: sends that program every guess, and tests the block that each read filled for equality with
 * the one that got the PIN. With SHARED in the environment, the program reads both into one buffer. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

static _Alignas(64) char pin[64], request[64];
static _Alignas(64) volatile char used;

static int serve(const char *path)
{
    if (read(open(path, O_RDONLY), pin, 16) < 1)
        return 2;
    used = pin[0];
    while (read(0, getenv("SHARED") ? pin : request, 5) > 0) {}
    return 0;
}

int main(int count, char **arguments)
{
    if (count == 2)
        return serve(arguments[1]);
    FILE *guesses = fopen("guesses", "w");
    for (int guess = 0; guess < 10000; guess++)
        fprintf(guesses, "%04d\n", guess);
    fclose(guesses);
    pid_t child = fork();
    if (child == 0)
        dup2(open("guesses", O_RDONLY), 0), ptrace(PTRACE_TRACEME), execv(arguments[1], arguments + 1), exit(3);
    struct {
        long at, low, high;
    } secret = {0}, now;
    int status, requests = 0;
    for (wait(NULL); ptrace(PTRACE_SYSCALL, child, 0, 0), wait(&status), WIFSTOPPED(status);) {
        struct user_regs_struct registers;
        ptrace(PTRACE_GETREGS, child, 0, &registers);
        if (registers.orig_rax != SYS_read || (long)registers.rax <= 0)
            continue;
        now.at = registers.rsi;
        now.low = ptrace(PTRACE_PEEKDATA, child, now.at, 0), now.high = ptrace(PTRACE_PEEKDATA, child, now.at + 8, 0);
        if (registers.rdi != 0)
            secret = now;
        else if (requests++, memcmp(&secret, &now, sizeof now) == 0)
            return printf("the PIN is %04d\n", requests - 1), kill(child, SIGKILL), 0;
    }
    printf("nothing learnt from %d requests\n", requests);
}
