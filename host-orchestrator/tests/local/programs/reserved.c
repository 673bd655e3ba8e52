/* Before its system calls, it writes and reads by turns a vector register that translated code keeps for itself. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static uint64_t key[2];
static volatile uint64_t copy;

int main(int count, char **arguments)
{
    if (count < 2 || read(open(arguments[1], O_RDONLY), key, sizeof key) < 0)
        return 1;
    for (int round = 0; round < 50; round++) {
        uint64_t word;
        __asm__ volatile("movdqu %1, %%xmm12; mov %2, %%eax; syscall; movq %%xmm12, %0; mov %2, %%eax; syscall"
                         : "=d"(word) : "m"(key), "i"(SYS_getppid) : "rax", "rcx", "r11", "xmm12");
        copy = word;
    }
    puts(copy == key[0] ? "kept" : "lost");
}
