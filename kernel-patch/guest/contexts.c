/* Signal handlers, children and seccomp filters see the registers that the program had. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "layouts.h"

static struct registers in_handler;

static void swap_context(int signal, siginfo_t *info, void *context)
{
    struct registers replacement = pattern(2);
    (void)signal, (void)info;
    transfer_context(READ, &in_handler, context);
    transfer_context(WRITE, &replacement, context);
    /* The handler's own registers are saved and restored in between. */
    usleep(1000);
}

static void check_signal(void)
{
    struct sigaction action = {.sa_sigaction = swap_context, .sa_flags = SA_SIGINFO};
    struct registers registers = pattern(1);
    CHECK(sigaction(SIGTRAP, &action, NULL) == 0);
    across_breakpoint(&registers);
    CHECK_SAME(in_handler, pattern(1));
    CHECK_SAME(registers, pattern(2));
}

static void check_child(struct registers before)
{
    struct registers found = before;
    int status;
    across_system_call(&found);
    long child = found.general[RAX];
    CHECK_SAME(found, after_call(before, &found, child));
    if (child == 0)
        _exit(0);
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static void check_fork_and_clone(void)
{
    struct registers registers = pattern(3);
    registers.general[RAX] = SYS_fork;
    check_child(registers);
    registers.general[RAX] = SYS_clone;
    registers.general[RDI] = SIGCHLD | CLONE_FILES;
    registers.general[RSI] = 0;
    check_child(registers);
}

static long call(struct registers before)
{
    struct registers found = before;
    across_system_call(&found);
    CHECK_SAME(found, after_call(before, &found, found.general[RAX]));
    return found.general[RAX];
}

/* The filter refuses a call only if each half of all six arguments is as expected. */
static void check_seccomp(void)
{
    static const int arguments[] = {RDI, RSI, RDX, R10, R8, R9};
    struct registers registers = pattern(4);
    struct sock_filter code[12 * 3 + 1], *next = code;
    for (int half = 0; half < 12; half++) {
        uint32_t expected = registers.general[arguments[half / 2]] >> 32 * (half % 2);
        size_t offset = offsetof(struct seccomp_data, args) + 4 * half;
        *next++ = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset);
        *next++ = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, expected, 1, 0);
        *next++ = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    }
    *next++ = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EDOM);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){next - code, code}) == 0);

    registers.general[RAX] = SYS_getppid;
    CHECK(call(registers) == -EDOM);
    for (int i = 0; i < 6; i++) {
        struct registers other = registers;
        other.general[arguments[i]]++;
        CHECK(call(other) == getppid());
    }
}

int main(void)
{
    check_signal();
    check_fork_and_clone();
    check_seccomp();
    return 0;
}
