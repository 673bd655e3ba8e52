/* A tracer reads and writes every register through each of ptrace's interfaces. */
#include <elf.h>
#include <signal.h>
#include <stddef.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "layouts.h"

static pid_t child;

static void by_regs(enum direction direction, struct registers *ours)
{
    struct user_regs_struct regs;
    CHECK(ptrace(PTRACE_GETREGS, child, 0, &regs) == 0);
    transfer_user_regs(direction, ours, &regs);
    if (direction == WRITE)
        CHECK(ptrace(PTRACE_SETREGS, child, 0, &regs) == 0);
}

static void by_word(enum direction direction, uint64_t *ours, size_t offset)
{
    if (direction == READ)
        *ours = ptrace(PTRACE_PEEKUSER, child, offset, 0);
    else
        CHECK(ptrace(PTRACE_POKEUSER, child, offset, *ours) == 0);
}

static void by_user_area(enum direction direction, struct registers *ours)
{
#define BY_WORD(lower, upper) \
    by_word(direction, &ours->general[upper], offsetof(struct user, regs.lower));
    EACH_GENERAL(BY_WORD)
}

static void by_fpregs(enum direction direction, struct registers *ours)
{
    struct user_fpregs_struct area;
    CHECK(ptrace(PTRACE_GETFPREGS, child, 0, &area) == 0);
    transfer_fxsave(direction, ours, &area);
    if (direction == WRITE)
        CHECK(ptrace(PTRACE_SETFPREGS, child, 0, &area) == 0);
}

static char xsave[XSAVE_LIMIT];
static struct iovec xsave_span = {xsave, sizeof xsave};

static void by_xstate(enum direction direction, struct registers *ours)
{
    CHECK(ptrace(PTRACE_GETREGSET, child, NT_X86_XSTATE, &xsave_span) == 0);
    transfer_xsave(direction, ours, xsave);
    if (direction == WRITE)
        CHECK(ptrace(PTRACE_SETREGSET, child, NT_X86_XSTATE, &xsave_span) == 0);
}

/* Starts a child that stops with pattern 1, and must go on with `expected`. */
static void start(struct registers expected)
{
    int status;
    CHECK((child = fork()) >= 0);
    if (child == 0) {
        struct registers registers = pattern(1);
        CHECK(ptrace(PTRACE_TRACEME, 0, 0, 0) == 0);
        across_breakpoint(&registers);
        CHECK_SAME(registers, expected);
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && WIFSTOPPED(status) && WSTOPSIG(status) == SIGTRAP);
}

static void finish(void)
{
    int status;
    CHECK(ptrace(PTRACE_CONT, child, 0, 0) == 0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void check_reads(struct registers expected)
{
    struct registers found = {0};
    by_regs(READ, &found);
    by_xstate(READ, &found);
    CHECK_SAME(found, expected);
    memset(found.general, 0, sizeof found.general);
    for (int i = 0; i < VECTOR_COUNT; i++)
        memset(found.vector[i], 0, 16);
    by_user_area(READ, &found);
    by_fpregs(READ, &found);
    CHECK_SAME(found, expected);
}

/* Writing through an interface changes the registers that it covers, and no others. */
static void check_write(void (*interface)(enum direction, struct registers *), int general,
                        int lanes)
{
    struct registers expected = pattern(1), written = pattern(2);
    if (general)
        memcpy(expected.general, written.general, sizeof written.general);
    for (int i = 0; i < VECTOR_COUNT; i++)
        memcpy(expected.vector[i], written.vector[i], 8 * lanes);
    start(expected);
    check_reads(pattern(1));
    interface(WRITE, &written);
    check_reads(expected);
    finish();
}

/* A component that the header leaves out is zero, whatever its bytes say. */
static void check_absent_component(void)
{
    struct registers expected = pattern(1), unused;
    for (int i = 0; i < VECTOR_COUNT; i++)
        memset(&expected.vector[i][2], 0, 16);
    start(expected);
    by_xstate(READ, &unused);
    xsave[XSAVE_FEATURES] &= ~4;
    CHECK(ptrace(PTRACE_SETREGSET, child, NT_X86_XSTATE, &xsave_span) == 0);
    finish();
}

/* A refused write leaves the state as it was. */
static void check_refused_write(void)
{
    struct registers unused;
    start(pattern(1));
    by_xstate(READ, &unused);
    xsave[XSAVE_FEATURES + 16] = 1;
    CHECK(ptrace(PTRACE_SETREGSET, child, NT_X86_XSTATE, &xsave_span) == -1 && errno == EINVAL);
    check_reads(pattern(1));
    finish();
}

int main(void)
{
    check_write(by_regs, 1, 0);
    check_write(by_user_area, 1, 0);
    check_write(by_fpregs, 0, 2);
    check_write(by_xstate, 0, 4);
    check_absent_component();
    check_refused_write();
    return 0;
}
