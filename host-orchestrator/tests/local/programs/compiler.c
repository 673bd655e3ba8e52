// Adds with code that it makes. With an argument it can do without.
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

static int interpret(int one, int other) { return one + other; }

int main(int count, char **arguments)
{
    (void)arguments;
    static const unsigned char add[] = {0x8d, 0x04, 0x37, 0xc3};
    void *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, add, sizeof add);
    if (mprotect(code, 4096, PROT_READ | PROT_EXEC) != 0) {
        if (count == 1)
            return 3;
        code = interpret;
    }
    printf("%d\n", ((int (*)(int, int))code)(40, 2));
}
