// build: cc -O2
// The kernel is never given one address for secret bytes and for public ones, which would let the sender
// of those test guesses. A child is watched while it waits in each call.
#include "../../../include/cfx.h"
#include "show.h"

static unsigned long buffer_of_next_call(pid_t child, int descriptor)
{
    char path[64], line[256];
    sprintf(path, "/proc/%d/syscall", child);
    for (unsigned long number, first, second;; usleep(1000)) {
        int file = MUST(open(path, O_RDONLY));
        line[MUST(read(file, line, sizeof line - 1))] = 0, close(file);
        if (sscanf(line, "%ld %lx %lx", &number, &first, &second) == 3 && number == SYS_read && first == descriptor)
            return second;
    }
}

int main(void)
{
    static char pin[16], request[16];
    int keys[2], requests[2];
    MUST(pipe(keys)), MUST(pipe(requests));
    pid_t child = MUST(fork());
    if (child == 0)
        _exit(read(keys[0], pin, 16) + read(requests[0], request, 16) + read(dup2(keys[0], 20), pin, 16)
              + read(dup2(requests[0], 32), request, 16));
    cfx_classify(pin, 16);
    unsigned long first_key = buffer_of_next_call(child, keys[0]);
    MUST(write(keys[1], pin, 16));
    unsigned long guess = buffer_of_next_call(child, requests[0]);
    MUST(write(requests[1], "7294", 4));
    unsigned long later_key = buffer_of_next_call(child, 20);
    /* Guesses that count as secret stay apart from the key too. */
    MUST(write(requests[1], pin, 16)), MUST(read(requests[0], request, 16));
    MUST(write(keys[1], pin, 16));
    SHOW(buffer_of_next_call(child, 32) != later_key);
    kill(child, SIGKILL), wait(NULL);
    SHOW(first_key != guess && later_key != guess);
}
