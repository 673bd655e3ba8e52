/* The part of sampled.c that has the secret. It derives the bit in registers, without branching. */
#include <sys/syscall.h>

#include "secret.h"

/* Leaves the round's bit in rbx. Only the round's number, which never recurs, is in memory. */
.macro begin name
    .globl \name
\name:
    .irp r, rbx, rbp, r12, r13, r14, r15
    push %\r
    .endr
    movabs $SECRET_SCATTER, %rcx
    mov round_number(%rip), %rax
    imul %rcx, %rax
    mov %rax, %rbx
    shr $32, %rbx
    xor %rax, %rbx
    imul %rcx, %rbx
    shr $63, %rbx
.endm

.macro end
    wipe_general
#ifdef SSE_ONLY
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    pxor %xmm\n, %xmm\n
    .endr
#else
    vzeroall
#endif
    .irp r, r15, r14, r13, r12, rbp, rbx
    pop %\r
    .endr
    ret
.endm

.macro bit_to_general
    shl $8, %rbx
    movabs $SECRET_GENERAL, %rax
    or %rbx, %rax
    .set number, 0
    .irp r, rax, rbx, rcx, rdx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15
    .ifnc \r, rsp
    lea number(%rax), %\r
    .endif
    .set number, number + 1
    .endr
    /* The flags are saved in the clear, so they must not depend on the bit. */
    cmp %rax, %rax
.endm

.macro bit_to_vectors
    movabs $SECRET_VECTOR, %rax
    imul %rax, %rbx
    load_vectors
.endm

.macro yield_until_seen
    movb $1, holding(%rip)
1:  mov $SYS_sched_yield, %eax
    syscall
    cmpb $0, holding(%rip)
    jne 1b
.endm

begin hold_in_system_call
    bit_to_general
    yield_until_seen
end

begin hold_in_interrupt
    bit_to_general
    movb $1, holding(%rip)
1:  cmpb $0, holding(%rip)
    jne 1b
end

begin hold_in_context_switch
    bit_to_vectors
    yield_until_seen
end

/* No other thread runs, so only the kernel's own use of vector registers saves these. */
begin hold_in_kernel_fpu
    bit_to_vectors
    write_to_urandom
    call show
end

/* Waits until the host has looked at this round. */
    .globl show
show:
    mov round_number(%rip), %rax
    mov %rax, mailbox(%rip)
1:  cmp mailbox+8(%rip), %rax
    jne 1b
    ret
