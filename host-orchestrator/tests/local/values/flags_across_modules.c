// cc: -w -pthread -mno-red-zone
/* A library routine that answers in the carry flag. With LIB, this is the library. */
#ifdef LIB
__asm__(".globl below\n.type below,@function\nbelow: cmp %rsi, %rdi; ret"); /* answers in the carry flag */
#else
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
extern void below(void);
int main(int argc, char **argv) {
    static volatile char key[64], used;
    if (read(open(argv[1], O_RDONLY), (char *)key, 64) != 64) return 2;
    used = key[0];
    int carry;
    __asm__("call *below@GOTPCREL(%%rip)" : "=@ccc"(carry) : "D"(atol(argv[2])), "S"(5L));
    printf("%s < 5: %d\n", argv[2], carry);
}
#endif
