// build: cc -O2
// The runtime keeps no copy of what a finished call or a handled signal carried. The control is a call
// that has not finished.
#include "show.h"
#include <sys/socket.h>
#include <sys/uio.h>

static char secret[] = "0pen-5esame";
static int ready[2];

static void ignore(int signal) {}

static void finished_calls(void)
{
    char buffer[2000] = "", *late = strcpy(buffer + 1500, secret);
    int pair[2];
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    MUST(writev(pair[0], &(struct iovec){buffer, sizeof buffer}, 1) + read(pair[1], buffer, sizeof buffer));
    MUST(write(pair[0], buffer, sizeof buffer));
    SHOW(readv(pair[1], (struct iovec[]){{buffer, 1}, {(void *)8, 1}, {buffer, sizeof buffer}}, 3) < 2);
    SHOW(setsockopt(pair[0], SOL_SOCKET, SO_BINDTODEVICE, late, sizeof secret));
    SHOW(execle("/nonexistent", "a", "b", "c", late, NULL, (char *[]){late, NULL}));
    signal(SIGUSR1, ignore);
    long number = SYS_kill;
    __asm__ volatile("movq (%3), %%xmm9; syscall; pxor %%xmm9, %%xmm9"
                     : "+a"(number) : "D"(getpid()), "S"(SIGUSR1), "r"(late) : "rcx", "r11", "xmm9", "memory");
    close(ready[1]);
    pause();
}

static void unfinished_call(void)
{
    static char large[1 << 18];
    /* `write` would use so large a public buffer in place. */
    MUST(writev(ready[1], &(struct iovec){strcpy(large, secret), sizeof large}, 1));
}

/* Whether the secret is in any thread area of a child, once that has closed or written to `ready`. */
static int lingers_after(void (*body)(void))
{
    MUST(pipe(ready));
    pid_t child = MUST(fork());
    if (child == 0)
        body(), _exit(1);
    static char path[64], line[300], bytes[2 << 20];
    close(ready[1]);
    MUST(read(ready[0], line, 1));
    sprintf(path, "/proc/%d/maps", child);
    FILE *maps = fopen(path, "r");
    sprintf(path, "/proc/%d/mem", child);
    int memory = MUST(open(path, O_RDONLY)), found = 0;
    for (unsigned long start, end; fgets(line, sizeof line, maps) && sscanf(line, "%lx-%lx", &start, &end);)
        if (start >= 0x300000000000 && start < 0x500000000000)
            found |= memmem(bytes, MUST(pread(memory, bytes, end - start, start)), secret, 8) != NULL;
    kill(child, SIGKILL), wait(NULL);
    return found;
}

int main(int count, char **arguments)
{
    int is_hardened = (unsigned long)&count >> 40 == 0;
    SHOW(lingers_after(finished_calls));
    SHOW(lingers_after(unfinished_call) == is_hardened);
}
