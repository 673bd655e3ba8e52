// build: cc -O2
// build: cc -O2 -no-pie -fno-pie -Wl,-z,noseparate-code
// build: cc -O2 -s
// Hand-written functions without unwind entries, with constants and bytes that do not decode among them.
#include <stdio.h>

__asm__(".text\n"
        /* The last constant starts a ten-byte instruction, which swallows the function's start. */
        "squares: .long 0, 1, 4, 9, 16, 25; .byte 0x48, 0xb8\n"
        "square: lea squares(%rip), %rax; mov (%rax, %rdi, 4), %eax; ret\n"
        ".balign 16\n"
        "reversal: .byte 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0\n"
        "reverse: movdqu (%rdi), %xmm0; pshufb reversal(%rip), %xmm0; movdqu %xmm0, (%rdi); ret\n"
        "skips_rubbish: .cfi_startproc; lea 1(%rdi), %rax; jmp 1f\n"
        "    .byte 0x06, 0x0f, 0x04, 0xd6, 0x62, 0xff, 0xe8\n"
        "1:  add %rax, %rax; lea 2f(%rip), %rdx; jmp *%rdx\n"
        "    .byte 0x27, 0xc4, 0x48, 0xb9\n"
        "2:  inc %rax; ret; .cfi_endproc\n"
        /* Nothing names this function but a word of data. */
        ".byte 0x48, 0xba\n"
        "3:  lea 100(%rdi), %rax; ret\n"
        ".data; .balign 8; unnamed: .quad 3b; .text\n");
long square(long), skips_rubbish(long);
void reverse(char *);
extern long (*unnamed)(long);

int main(void)
{
    char text[] = "sixteen letters!";
    reverse(text);
    puts(text);
    for (long number = 0; number < 6; number++)
        printf("%ld %ld %ld\n", square(number), skips_rubbish(number), unnamed(number));
    unsigned sum = 0;
    for (int offset = 0; offset < 64; offset++)
        sum = sum * 31 + ((const volatile unsigned char *)square)[offset];
    printf("the code reads as %x\n", sum);
}
