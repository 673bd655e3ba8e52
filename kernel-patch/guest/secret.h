/*
 * Assembly macros that put a secret in registers and take it out again, without touching memory.
 * src/secret.rs defines the SECRET_ constants and explains them.
 */
#pragma once

/* Spreads rbx over the vector registers. Even ones are tagged; odd ones are zero if rbx is. */
.macro load_vectors
    movabs $SECRET_TAG, %rax
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    rol $3, %rbx
    mov %rbx, %rcx
    .if \n % 2 == 0
    xor %rax, %rcx
    .endif
#ifdef SSE_ONLY
    movq %rbx, %xmm\n
    pinsrq $1, %rcx, %xmm\n
#else
    vmovq %rbx, %xmm\n
    vpinsrq $1, %rcx, %xmm\n, %xmm\n
    vinserti128 $1, %xmm\n, %ymm\n, %ymm\n
#endif
    .endr
    wipe_general
.endm

.macro wipe_general
    .irp r, rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15
    xor %\r, %\r
    .endr
.endm

/* Two blocks' worth of input makes the kernel hash it, between kernel_fpu_begin and its end. */
.macro write_to_urandom
    mov $SYS_write, %eax
    mov urandom(%rip), %edi
    lea entropy(%rip), %rsi
    mov $128, %edx
    syscall
.endm

.lcomm entropy, 128
