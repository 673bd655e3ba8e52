// build: cc -O2
// build: cc -O2 -static
// A filter that fits the original fits the hardened program, and forbids what it forbade.
#include "show.h"
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <time.h>
#include <ucontext.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define ANSWER(verdict) BPF_STMT(BPF_RET, verdict)
#define IF_EQUAL(value, verdict) BPF_JUMP(BPF_JMP | BPF_JEQ, value, 0, 1), ANSWER(verdict)
#define ALLOW(name) IF_EQUAL(SYS_##name, SECCOMP_RET_ALLOW)

static void confine(int by_prctl)
{
    struct sock_filter steps[] = {
        LOAD(nr), ALLOW(write), ALLOW(lseek), ALLOW(newfstatat), ALLOW(brk), ALLOW(munmap), ALLOW(rt_sigreturn),
        ALLOW(exit_group),
        IF_EQUAL(SYS_getrandom, SECCOMP_RET_ERRNO | EDOM),
        IF_EQUAL(SYS_madvise, SECCOMP_RET_ERRNO | EPERM),
        IF_EQUAL(SYS_getcwd, SECCOMP_RET_TRAP),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_mmap, 0, 3), LOAD(args[3]), IF_EQUAL(MAP_PRIVATE | MAP_ANONYMOUS, SECCOMP_RET_ALLOW),
        ANSWER(SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    SHOW(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    SHOW(by_prctl ? prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) : syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter));
}

static void emulate(int signal, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    SAY("trapped %d %lld %d\n", info->si_syscall, registers[REG_RAX], (greg_t)info->si_call_addr == registers[REG_RIP]);
    registers[REG_RAX] = 1234;
}

static void work(void)
{
    static char folder[200] = "untouched";
    struct timespec now;
    for (size_t size = 1000; size < 20 << 20; size *= 4) {
        char *volatile block = memset(malloc(size), 1, size);
        free(block);
    }
    char *pages = anonymous(4 << 20, READ_WRITE, MAP_PRIVATE);
    SHOW(madvise(pages, PAGE, MADV_DONTNEED));
    SHOW(syscall(SYS_getrandom, pages, 8, 0));
    SHOW(write(-1, pages, 4 << 20));
    /* The vDSO answers this on any machine, so the filter need not allow it. */
    SHOW(clock_gettime(CLOCK_MONOTONIC_COARSE, &now));
    SHOW(syscall(SYS_getcwd, folder, sizeof folder));
    SAY("%s\n", folder);
}

static void fitting(void) { confine(0), work(); }
static void forbidden_call(void) { confine(1), work(), SHOW(getppid() > 0); }
static void forbidden_flags(void) { confine(0), SHOW(anonymous(PAGE, PROT_READ, MAP_SHARED) != MAP_FAILED); }

static void strict(void)
{
    MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT));
    syscall(SYS_exit, write(1, "strict\n", 7));
}

static void landlocked(void)
{
    struct landlock_ruleset_attr handled = {LANDLOCK_ACCESS_FS_READ_FILE};
    struct landlock_path_beneath_attr rule = {LANDLOCK_ACCESS_FS_READ_FILE, open("/usr/include", O_PATH)};
    int rules = SHOW(syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0));
    SHOW(syscall(SYS_landlock_add_rule, rules, LANDLOCK_RULE_PATH_BENEATH, &rule, 0));
    SHOW(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    SHOW(syscall(SYS_landlock_restrict_self, rules, 0));
    SHOW(open("/usr/include/stdio.h", O_RDONLY));
    SHOW(open("/etc/passwd", O_RDONLY));
}

static void capabilities(void)
{
    struct __user_cap_header_struct header = {0};
    struct __user_cap_data_struct sets[2] = {{0}, {7, 7, 7}};
    SHOW(syscall(SYS_capget, &header, NULL) + header.version);
    /* The first version has one set. */
    SHOW(syscall(SYS_capget, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_1}, sets) + sets[1].effective);
    memset(sets, 0, sizeof sets);
    SHOW(syscall(SYS_capset, &header, sets));
    SHOW(syscall(SYS_capget, &header, sets) + sets[0].permitted);
    SHOW(prctl(PR_CAPBSET_READ, CAP_CHOWN));
}

int main(void)
{
    sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
    SHOW(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, NULL));
    SHOW(syscall(SYS_seccomp, SECCOMP_SET_MODE_STRICT, 1, NULL));
    SHOW(syscall(SYS_seccomp, SECCOMP_GET_ACTION_AVAIL, 0, &(unsigned){SECCOMP_RET_LOG}));
    APART(fitting);
    APART(forbidden_call);
    APART(forbidden_flags);
    /* Strict mode cannot be entered under a filter, such as a container's. */
    if (prctl(PR_GET_SECCOMP) == 0)
        APART(strict);
    APART(landlocked);
    APART(capabilities);
}
