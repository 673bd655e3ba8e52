// cc: -fsplit-stack -rdynamic -fno-optimize-sibling-calls
// return_addresses KEY DEPTH: looks at its return addresses, and recurses with a key through stack segments.
// libgcc's __morestack counts on the one byte of `ret` that follows its caller's call.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void show(const unsigned char *address)
{
    Dl_info info;
    if (dladdr(address, &info) && info.dli_sname)
        printf("%s+%td after %02x\n", info.dli_sname, address - (unsigned char *)info.dli_saddr, address[-5]);
}

__attribute__((noinline, no_split_stack)) void look_back(void)
{
    void *frames[2];
    show(__builtin_return_address(0));
    for (int count = backtrace(frames, 2), at = 0; at < count; at++)
        show(frames[at]);
}

__attribute__((noinline)) uint64_t descend(const volatile uint64_t *key, int depth)
{
    volatile uint64_t copy[64];
    for (int at = 0; at < 64; at++)
        copy[at] = key[at % 4] * 3;
    return depth ? descend(copy, depth - 1) ^ copy[depth % 64] : key[0];
}

__attribute__((no_split_stack)) int main(int count, char **arguments)
{
    uint64_t key[4], sum = 0;
    FILE *file = count == 3 ? fopen(arguments[1], "rb") : NULL;
    if (!file || fread(key, sizeof key, 1, file) != 1)
        return 1;
    look_back();
    for (int round = 0; round < 3; round++)
        sum += descend(key, atoi(arguments[2]));
    printf("%016lx\n", sum);
}
