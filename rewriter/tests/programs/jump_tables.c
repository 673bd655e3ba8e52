// build: cc -O2
// build: cc -O2 -no-pie -fno-pie
// A jump table that two functions share, and targets that are one byte apart.
#include <stdio.h>

__asm__(".text\n"
        "first: .cfi_startproc; mov $10, %eax; lea table(%rip), %rdx\n"
        "    movslq (%rdx, %rdi, 4), %rcx; add %rdx, %rcx; jmp *%rcx\n"
        "1:  add $1, %eax; ret\n"
        "2:  add $2, %eax; ret; .cfi_endproc\n"
        "second: .cfi_startproc; mov $20, %eax; lea table(%rip), %rdx\n"
        "    movslq 4(%rdx, %rdi, 4), %rcx; add %rdx, %rcx; jmp *%rcx\n"
        "3:  add $3, %eax; ret\n"
        "4:  neg %eax; ret; .cfi_endproc\n"
        ".section .rodata; .balign 4\n"
        "table: .long 1b - table, 3b - table, 2b - table, 4b - table, 1b - table\n"
        ".text\n"
        /* No table lists these targets: the address is computed. */
        "toggles: lea 5f(%rip), %rdx; add %rdi, %rdx; xor %eax, %eax; jmp *%rdx\n"
        "5:  cmc; cmc; cmc; nop; cmc; adc $0, %eax; ret\n"
        "returns: ret; ret; ret\n");
int first(long), second(long), toggles(long);
extern char returns[];

int main(void)
{
    for (long index = 0; index < 4; index++)
        printf("%d %d\n", first(index), second(index));
    for (long skipped = 0; skipped < 6; skipped++)
        printf("%d", toggles(skipped));
    for (volatile int offset = 0; offset < 3; offset++)
        ((void (*)(void))(returns + offset))();
    puts("");
}
