// build: every kind
// Starting scripts and other programs, and working on after a daemon's preparations.
#include "show.h"
#include <grp.h>
#include <sched.h>
#include <spawn.h>
#include <sys/stat.h>

static char own[PAGE];

static void script(const char *name, const char *first_line)
{
    int file = MUST(open(name, O_WRONLY | O_CREAT | O_TRUNC, 0755));
    dprintf(file, "#!%s\necho \"$0 ran with $*\"\n", first_line);
    close(file);
}

static void spawn(const char *path)
{
    pid_t child;
    int status = 0;
    int error = posix_spawn(&child, path, NULL, NULL, (char *[]){"ignored", "one", "two words", NULL}, environ);
    if (!error)
        wait(&status);
    SAY("spawning: error %d, status %x\n", error, status);
}

static void by_descriptor(void) { fexecve(open(own, O_RDONLY), (char *[]){"program", "fexecve", NULL}, environ); }

static void without_descriptors(void)
{
    for (int descriptor = 0; descriptor < 1024; descriptor++)
        if (descriptor != 1)
            close(descriptor);
    SHOW(open("/dev/null", O_RDONLY));
    SHOW(system("exit 4"));
    execl(own, "program", "after closing all", NULL);
}

static void confined(void)
{
    int is_root = geteuid() == 0;
    mkdir("jail", 0755);
    if (!is_root)
        SHOW(unshare(CLONE_NEWUSER));
    SHOW(chroot("jail") + chdir("/"));
    if (is_root)
        SHOW(setgroups(0, NULL) + setgid(65534) + setuid(65534));
    SHOW(access("/proc/self/exe", F_OK));
    SHOW(strlen(strcpy(malloc(5 << 20), "memory still comes")));
    SHOW(execl("/bin/sh", "sh", "-c", "exit", NULL));
    APART(abort);
}

static void unprivileged(void)
{
    if (geteuid() == 0)
        SHOW(setgroups(0, NULL) + setgid(65534) + setuid(65534));
    SHOW(system("id -u"));
}

static void retitle(char *title)
{
    char shown[12] = "";
    memcpy(title, "new title", 10);
    MUST(read(open("/proc/self/cmdline", O_RDONLY), shown, 10));
    /* Where every store is masked, the title counts as secret. */
    for (int at = 0; at < 10; at++)
        shown[at] = shown[at] == '?' ? title[at] : shown[at];
    SAY("ps shows %s\n", shown);
}

int main(int count, char **arguments)
{
    /* A hardened program has its stack below 1 TiB. */
    int is_hardened = (unsigned long)&count >> 40 == 0;
    if (count > 1) {
        while (*++arguments)
            SAY("[%s]", *arguments);
        SAY(" as hardened as its parent: %d\n", is_hardened == (getenv("HARDENED") != NULL));
        return 0;
    }
    if (is_hardened)
        setenv("HARDENED", "", 1);
    char line[2 * PAGE];
    MUST(readlink("/proc/self/exe", own, sizeof own));
    script("by-shell", "/bin/sh -e"), spawn("./by-shell");
    script("by-us", " program"), spawn("./by-us");
    script("by-us", "program\t an  option \t"), spawn("./by-us");
    chmod("by-us", 0644), spawn("./by-us"), unlink("by-us");
    script("orphan", "/nonexistent"), spawn("./orphan");
    spawn(own), spawn("/proc/self/exe"), spawn("/tmp");

    FILE *pipe = popen("./by-shell piped; ./program through a shell >/dev/null", "r");
    SAY("%s", fgets(line, sizeof line, pipe));
    SHOW(pclose(pipe));
    APART(by_descriptor);
    APART(without_descriptors);
    APART(confined);
    APART(unprivileged);
    retitle(arguments[0]);
}
