/* What the cases share. A case prints what it sees, and the hardened program has to print the same. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static inline long shown(const char *what, long result)
{
    dprintf(1, "%s: %ld %s\n", what, result, result == -1 ? strerror(errno) : "");
    return result;
}

static inline long required(const char *what, long result)
{
    if (result == -1)
        exit(shown(what, result) & 99);
    return result;
}

#define SHOW(expression) shown(#expression, (long)(expression))
#define SAY(...) dprintf(1, __VA_ARGS__)
/* For a call that has to work, and whose result differs from run to run. */
#define MUST(expression) required(#expression, (long)(expression))

static inline void apart(const char *what, void (*body)(void))
{
    int status;
    if (MUST(fork()) == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        body();
        _exit(0);
    }
    while (wait(&status) < 0 && errno == EINTR) {}
    SAY("%s ended with %x\n", what, status & ~0x80);
}

/* Runs a function in a child process, and prints how that ended. */
#define APART(body) apart(#body, body)

static inline void *anonymous(size_t length, int protection, int flags)
{
    return mmap(NULL, length, protection, flags | MAP_ANONYMOUS, -1, 0);
}

enum { PAGE = 4096, READ_WRITE = PROT_READ | PROT_WRITE };
