// build: every kind
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

static void report(const char *what)
{
    int status;
    wait(&status);
    printf("%s: %x\n", what, status);
}

int main(int count, char **arguments)
{
    setvbuf(stdout, NULL, _IONBF, 0);
    if (count > 1) {
        printf("again with %s and %s\n", arguments[1], getenv("GREETING"));
        return 0;
    }
    if (fork() == 0)
        exit(3);
    report("fork");
    if (vfork() == 0) {
        execl("/bin/echo", "echo", "from vfork", NULL);
        _exit(1);
    }
    report("vfork");
    pid_t child;
    posix_spawn(&child, "/bin/echo", NULL, NULL, (char *[]){"echo", "spawned", NULL}, environ);
    report("spawn");
    puts(strerror(posix_spawn(&child, "/nonexistent", NULL, NULL, arguments, environ)));
    printf("system: %x\n", system("exit 5"));

    char own[4096] = "";
    printf("%s\n", readlink("/proc/self/exe", own, sizeof own - 1) > 0 ? own : "unknown");
    struct stat status;
    fstat(open("/proc/self/exe", O_RDONLY | O_CLOEXEC), &status);
    printf("%s has %ld bytes\n", realpath("/proc/self/exe", own), (long)status.st_size);
    mlockall(MCL_CURRENT);
    setenv("GREETING", "hello", 1);
    execl("/proc/self/exe", "program", "an argument", NULL);
}
