// build: cc -O2 -rdynamic
// plugin: cc -O2 -shared -fPIC -DPLUGIN -Wl,-z,lazy
// Values in the registers and flags that optimized code likes to borrow, and calls that it shortens.
#include <dlfcn.h>
#include <setjmp.h>
#include <stdio.h>

#ifdef PLUGIN
__asm__(
    ".intel_syntax noprefix\n"
    ".macro function name; .globl \\name; .type \\name, @function; \\name:\n.endm\n"
    ".macro switch_to case\n"
    "    .pushsection .rodata; .p2align 2; 8: .long \\case - 8b, 0; .popsection\n"
    "    lea rdx, [rip + 8b]; movsxd rax, dword ptr [rdx]; add rax, rdx; jmp rax\n"
    ".endm\n"

    // A nested function, which reads its static chain only in a case.
    "function chained; push 41; mov r10, rsp; call nested; pop rax; ret\n"
    ".type nested, @function; nested: switch_to 1f\n"
    "1:  add qword ptr [r10], 1; ret\n"

    ".pushsection .tbss, \"awT\", @nobits; own: .zero 8; .popsection\n"
    "function across_a_descriptor; push rbx; mov r10d, 40; mov r11d, 2\n"
    "    lea rax, [rip + own@tlsdesc]; call [rax + own@tlscall]; pop rbx; switch_to 1f\n"
    "1:  lea rax, [r10 + r11]; ret\n"

    "function through_own_stub; call juggle@plt; add eax, 2; ret\n"
    "function juggle; pop rdi; mov eax, 40; push rdi; ret\n"

    // As multi-precision loops enter their unrolled body.
    "function carry_through_a_table; .pushsection .data; 8: .quad 1f; .popsection\n"
    "    lea rdx, [rip + 8b]; mov eax, 41; stc; jmp [rdx]\n"
    "1:  adc eax, 0; ret\n"

    "function across_a_callback; push rbx; mov r10d, 30; mov r11d, 10; mov eax, 2; movq xmm15, rax\n"
    "    call rdi; movq rax, xmm15; add rax, r10; add rax, r11; pop rbx; ret\n"
    "function sparing; mov rax, rsp; mov rax, [rax]; mov [rsp - 16], rax; paddq xmm0, [rsp - 24]; ret\n"
    ".att_syntax\n");

long chained(void), across_a_descriptor(void), through_own_stub(void), carry_through_a_table(void);
long across_a_callback(void (*)(void));
void sparing(void);

int replaced(void) { return -1; }

static jmp_buf way_out;
static void escape(void) { longjmp(way_out, 1); }

void run(void)
{
    // Words are bound in the first round.
    for (int round = 0; round < 2; round++) {
        printf("%ld %ld %ld ", chained(), across_a_descriptor(), through_own_stub());
        printf("%ld %ld %d\n", carry_through_a_table(), across_a_callback(sparing), replaced());
    }
    if (!setjmp(way_out))
        across_a_callback(escape);
    printf("%ld\n", across_a_callback(sparing));
}
#else
int replaced(void) { return 42; }

int main(int count, char **arguments)
{
    void (*run)(void) = dlsym(dlopen(arguments[count - 1], RTLD_LAZY), "run");
    run();
}
#endif
