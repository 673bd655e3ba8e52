// build: cc -O2
// plugin: cc -O2 -shared -fPIC -DPLUGIN -nostartfiles -mtls-dialect=gnu2 -fuse-ld=lld -Wl,--version-script=tests/programs/bare_library.map,--hash-style=both,--pack-dyn-relocs=none
// A library without DT_INIT, with two versions of one symbol, an IFUNC and a TLS descriptor.
#define _GNU_SOURCE
#include <stdio.h>

#ifdef PLUGIN
__thread int counter = 7;

__attribute__((symver("answer@OLD"))) int old_answer(void) { return counter++; }
__attribute__((symver("answer@@NEW"))) int new_answer(void) { return 100 * counter++; }

static int plain(void) { return -counter; }
static int (*choose(void))(void) { return plain; }
int chosen(void) __attribute__((ifunc("choose")));
#else
#include <dlfcn.h>
#include <string.h>

void *old_memcpy(void *, const void *, size_t);
__asm__(".symver old_memcpy, memcpy@GLIBC_2.2.5");

static void call(const char *what, int (*function)(void))
{
    function ? printf("%s: %d\n", what, function()) : printf("%s: none\n", what);
}

int main(int count, char **arguments)
{
    void *library = dlopen(arguments[1], RTLD_LAZY);
    call("default", dlsym(library, "answer"));
    call("old", dlvsym(library, "answer", "OLD"));
    call("new", dlvsym(library, "answer", "NEW"));
    call("unknown version", dlvsym(library, "chosen", "OLD"));
    call("chosen", dlsym(library, "chosen"));
    call("hidden", dlsym(library, "old_answer"));
    char text[] = "overlapping";
    puts(old_memcpy(text + 1, text, 5));
}
#endif
