/* Ways in which a process can slip from the analyzer's sight. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

#include "probe.h"

static __attribute__((noinline)) void use_key(void)
{
    SECRET(key);
}

static void terminated(void)
{
    use_key();
    raise(SIGTERM);
}

static void killed(void)
{
    use_key();
    raise(SIGKILL);
}

/* The child makes no system call between its stores and its end. */
static void killed_while_running(void)
{
    static uint64_t block[2] __attribute__((aligned(16)));
    volatile int *is_done = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = fork();
    if (!child) {
        for (int round = 0; round < 1000; round++)
            __asm__ volatile("same_again: movq %1, %0" : "=m"(block) : "r"(*(uint64_t *)key));
        *is_done = 1;
        for (;;)
            ;
    }
    while (!*is_done)
        ;
    CHECK(kill(child, SIGKILL) == 0 && wait(NULL) == child);
}

static void replaced(void)
{
    use_key();
    execl("/bin/true", "true", NULL);
    abort();
}

/* Only root can do all of this. */
static void confined(void)
{
    for (int descriptor = 3; descriptor < 4096; descriptor++)
        close(descriptor);
    syscall(SYS_close_range, 3, ~0u, 0);
    if (geteuid() == 0)
        CHECK(chroot(".") == 0 && setgid(65534) == 0 && setuid(65534) == 0);
    CHECK(mmap(NULL, 4096, PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
    if (fork() == 0)
        use_key();
    else
        CHECK(wait(NULL) > 0);
}

static void generated_code(void)
{
    char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *code = 0xc3;
    CHECK(mprotect(code, 4096, PROT_READ | PROT_EXEC) == 0);
    ((void (*)(void))code)();
}

/* A program without a name cannot be started under DynamoRIO. */
static void unfollowed(void)
{
    int file = memfd_create("nameless", 0);
    CHECK(sendfile(file, open("/bin/true", O_RDONLY), NULL, 1 << 24) > 0);
    fexecve(file, (char *[]){"true", NULL}, environ);
    abort();
}

/* The new root holds a static copy of this program, and nothing of the analyzer. */
static void jailed(void)
{
    CHECK(geteuid() == 0 || unshare(CLONE_NEWUSER) == 0);
    CHECK(chroot(".") == 0);
    pid_t child;
    int status;
    CHECK(posix_spawn(&child, "/copy", NULL, NULL, (char *[]){"copy", "use_key", NULL}, environ) == 0);
    CHECK(wait(&status) > 0 && status == 0);
}

#define RULE(number, verdict) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1), BPF_STMT(BPF_RET | BPF_K, verdict)

static volatile sig_atomic_t trapped;

static void on_trap(int number)
{
    trapped++;
}

/* The filter forbids all that the analyzer needs, and still judges the program. */
static void filtered(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        RULE(SYS_read, SECCOMP_RET_ALLOW),
        RULE(SYS_exit_group, SECCOMP_RET_ALLOW),
        RULE(SYS_rt_sigreturn, SECCOMP_RET_ALLOW),
        RULE(SYS_getppid, SECCOMP_RET_ERRNO | ENOTTY),
        RULE(SYS_getuid, SECCOMP_RET_TRAP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    int file = open("key", O_RDONLY);
    signal(SIGSYS, on_trap);
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_DUMPABLE, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    CHECK(syscall(SYS_getppid) == -1 && errno == ENOTTY);
    syscall(SYS_getuid);
    memset(key, 0, sizeof key);
    CHECK(trapped == 1 && read(file, key, 1) == 1);
    use_key();
}

/* Without the analyzer, the watchdog ends this. */
static void watched(void)
{
    timer_t watchdog;
    struct timespec used;
    CHECK(timer_create(CLOCK_THREAD_CPUTIME_ID, NULL, &watchdog) == 0);
    CHECK(timer_settime(watchdog, 0, &(struct itimerspec){.it_value.tv_nsec = 100000000}, NULL) == 0);
    while (clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used) == 0 && used.tv_sec * 1000 + used.tv_nsec / 1000000 < 500)
        use_key();
}

int main(int argc, char **argv)
{
    read_key();
    CASE(terminated);
    CASE(killed);
    CASE(killed_while_running);
    CASE(replaced);
    CASE(confined);
    CASE(generated_code);
    CASE(unfollowed);
    CASE(jailed);
    CASE(use_key);
    CASE(filtered);
    CASE(watched);
    return 2;
}
