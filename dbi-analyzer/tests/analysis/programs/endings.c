/* Ways in which a process can slip from the analyzer's sight. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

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

static void unfollowed(void)
{
    syscall(SYS_execveat, AT_FDCWD, "/bin/true", (char *[]){"true", NULL}, environ, 0);
    abort();
}

int main(int argc, char **argv)
{
    read_key();
    CASE(terminated);
    CASE(killed);
    CASE(replaced);
    CASE(confined);
    CASE(generated_code);
    CASE(unfollowed);
    return 2;
}
