// build: cc -O2 -rdynamic -fno-optimize-sibling-calls
// build: cc -O0 -rdynamic -no-pie -fno-pie -Wl,--hash-style=sysv
// backtrace(3) through the C library and through a signal's trampoline, and dladdr on what it finds.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((noinline)) void name(void *address)
{
    Dl_info found;
    if (dladdr(address, &found))
        printf(" %s:%s", basename(found.dli_fname), found.dli_sname ? found.dli_sname : "?");
}

__attribute__((noinline)) void trace(void)
{
    void *frames[32];
    int count = backtrace(frames, 32);
    for (int index = 0; index < count; index++)
        name(frames[index]);
    printf(" (%d frames)\n", count);
}

void on_signal(int signal) { trace(); }

int compare(const void *one, const void *other)
{
    trace();
    raise(SIGUSR1);
    return 0;
}

int main(void)
{
    signal(SIGUSR1, on_signal);
    qsort((int[]){1, 2}, 2, sizeof(int), compare);
    Dl_info found;
    dladdr(compare, &found);
    printf("%s %d %d\n", found.dli_sname, found.dli_saddr == compare, dlsym(RTLD_DEFAULT, "compare") == compare);
}
