// build: cc -O2
// build: cc -O2 -no-pie -fno-pie
// build: cc -O2 -fcf-protection=none -mindirect-branch=thunk -mfunction-return=thunk
// Hand-written code that keeps values where the ABI says that nothing is kept.
#include <stdio.h>

__asm__(".text\n"
        "returns_carry: mov (%rdi), %eax; cmp $5, %eax; mov (%rdi), %rdi; ret\n"
        "reads_carry: call returns_carry; setc %al; movzbl %al, %eax; ret\n"
        "leaf: addq $1, (%rdi); ret\n"
        "keeps_scratch: mov $11, %r11; movq %r11, %xmm15; call leaf\n"
        "    movq %xmm15, %rax; add %r11, %rax; ret\n"
        "flags_across_jump: lea 1f(%rip), %rax; cmpl $5, (%rdi); mov %rax, -8(%rsp); jmp *-8(%rsp)\n"
        "1:  setg %al; movzbl %al, %eax; ret\n"
        "data_after_call: call 1f; .asciz \"inline\"\n"
        "1:  pop %rax; ret\n"
        "into_the_middle: jmp 1f + 1\n"
        "1:  lock incq (%rdi); mov (%rdi), %rax; ret\n"
        "table_in_text: lea 1f(%rip), %rax; mov 4(%rax), %eax; ret\n"
        "1:  .long 0x0f0f0f0f, 1234, 0xffffffff\n"
        "push_and_return: lea leaf(%rip), %rax; push %rax; ret\n"
        "keeps_wide: vpcmpeqb %ymm15, %ymm15, %ymm15; call leaf; call relay; mov $39, %eax; syscall\n"
        "    lea 1f(%rip), %rax; jmp *%rax\n"
        "1:  vpmovmskb %ymm15, %eax; vzeroupper; ret\n"
        "relay: mov (%rdi), %rax; adc %rax, 8(%rdi); jmp leaf\n"
        "keeps_high_half: vpcmpeqb %ymm0, %ymm0, %ymm0; movdqu (%rdi), %xmm0\n"
        "    vpmovmskb %ymm0, %eax; vzeroupper; ret\n");
long reads_carry(long *), keeps_scratch(long *), flags_across_jump(long *), into_the_middle(long *);
long table_in_text(void), keeps_high_half(long *), keeps_wide(long *);
void push_and_return(long *);
const char *data_after_call(void);

__attribute__((noinline)) static long by_table(int which, long value)
{
    switch (which) {
    case 0: return value + 3;
    case 1: return value * 7;
    case 2: return value ^ 0x55;
    case 3: return -value;
    case 4: return value / 3;
    case 5: return value << 2;
    default: return 0;
    }
}

int main(void)
{
    for (long start = 0; start < 10; start += 3) {
        long value[2] = {start, -start};
        long carry = reads_carry(value), kept = keeps_scratch(value), above = flags_across_jump(value);
        push_and_return(value);
        printf("%ld %ld %ld %ld", carry, kept, above, into_the_middle(value));
        printf(" %lx", keeps_wide((long[2]){0}));
        printf(" %lx %ld\n", keeps_high_half(value), by_table(value[0] % 7, value[0]));
    }
    volatile long double third = 1.0L / 3;
    printf("%s %ld %.20Lf\n", data_after_call(), table_in_text(), third * 2);
}
