/* The functions of registers.h. */
#include "registers.h"

#define GENERAL rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15
#define VECTORS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15

/* No register is left to point at the structure, so the general ones pass through the stack. */
.macro load name
    .globl \name
\name:
    .irp r, rbx, rbp, r12, r13, r14, r15, rdi
    push %\r
    .endr
    .irp n, VECTORS
    vmovdqu VECTORS_OFFSET + 32 * \n(%rdi), %ymm\n
    .endr
    .set at, VECTORS_OFFSET
    .rept GENERAL_COUNT
    .set at, at - 8
    push at(%rdi)
    .endr
    .irp r, GENERAL
    pop %\r
    .endr
.endm

.macro store
    sub $VECTORS_OFFSET, %rsp
    .set at, 0
    .irp r, GENERAL
    mov %\r, at(%rsp)
    .set at, at + 8
    .endr
    mov VECTORS_OFFSET(%rsp), %rdi
    .set at, 0
    .rept GENERAL_COUNT
    pop at(%rdi)
    .set at, at + 8
    .endr
    .irp n, VECTORS
    vmovdqu %ymm\n, VECTORS_OFFSET + 32 * \n(%rdi)
    .endr
    .irp r, rdi, r15, r14, r13, r12, rbp, rbx
    pop %\r
    .endr
    ret
.endm

load across_system_call
    syscall
store

load across_breakpoint
    int3
store

load across_spin
    push $5000
1:  decq (%rsp)
    jnz 1b
    add $8, %rsp
store

load spin_forever
    lock incl spinning(%rip)
1:  jmp 1b

    .comm spinning, 4, 4
