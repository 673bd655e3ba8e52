// Two threads work on secrets of their own, and print how many protection keys are in use beside the default one.
// With an argument, that program is run under a filter that kills for asking for one.
#include "../../../include/cfx.h"
#include "../programs/show.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/prctl.h>

static atomic_int done __attribute__((aligned(PAGE)));
static unsigned seen __attribute__((aligned(PAGE)));

static void work(void)
{
    volatile unsigned long state[8] = {1};
    cfx_classify((void *)state, sizeof state);
    for (int round = 0; round < 4000000; round++)
        state[round % 8] += state[(round + 1) % 8];
}

static void *other(void *unused)
{
    while (!done)
        work();
    return unused;
}

static void look(void)
{
    char line[512];
    FILE *mappings = fopen("/proc/self/smaps", "r");
    for (unsigned key; fgets(line, sizeof line, mappings);)
        if (sscanf(line, "ProtectionKey: %u", &key) == 1)
            seen |= 1 << key;
    fclose(mappings);
}

int main(int count, char **arguments)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_pkey_alloc, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    if (count > 1) {
        MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
        MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps}));
        MUST(execv(arguments[1], arguments + 1));
    }
    pthread_t thread;
    pthread_create(&thread, NULL, other, NULL);
    for (int round = 0; round < 12 && __builtin_popcount(seen >> 1) < 3; round++)
        work(), look();
    done = 1, pthread_join(thread, NULL);
    SAY("%d\n", __builtin_popcount(seen >> 1));
}
