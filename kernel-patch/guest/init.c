/* PID 1 of a test guest: runs the programs that its arguments name, reports on each, powers off. */
#include <fcntl.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <termios.h>

#include "check.h"

static void mount_at(const char *folder, const char *type)
{
    CHECK(mkdir(folder, 0755) == 0 || errno == EEXIST);
    CHECK(mount(type, folder, type, 0, NULL) == 0);
}

static void report_protection(void)
{
    char state[32] = "absent\n";
    FILE *file = fopen("/sys/kernel/regsave", "re");
    CHECK(file ? fgets(state, sizeof state, file) != NULL : errno == ENOENT);
    dprintf(1, "init: regsave %s", state);
}

static void run(const char *program)
{
    int status;
    dprintf(1, "init: starting %s\n", program);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0)
        CHECK(execl(program, program, NULL) == 0);
    CHECK(waitpid(child, &status, 0) == child);
    if (WIFEXITED(status))
        dprintf(1, "\ninit: %s ended: exit %d\n", program, WEXITSTATUS(status));
    else
        dprintf(1, "\ninit: %s ended: signal %d\n", program, WTERMSIG(status));
}

int main(int count, char **arguments)
{
    mount_at("/proc", "proc");
    mount_at("/sys", "sysfs");
    mount_at("/dev", "devtmpfs");
    mount_at("/tmp", "tmpfs");
    /* Throttling would switch away from programs that arrange their own scheduling. */
    CHECK(write(open("/proc/sys/kernel/sched_rt_runtime_us", O_WRONLY | O_CLOEXEC), "-1", 2) == 2);
    report_protection();
    /* The kernel passes words of its own command line that it does not know, too. */
    for (int i = 1; i < count; i++)
        if (access(arguments[i], X_OK) == 0)
            run(arguments[i]);
    tcdrain(1);
    return reboot(RB_POWER_OFF);
}
