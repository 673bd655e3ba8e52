/* One save and restore of the general registers, with and without the series' macros. */
#define __ASSEMBLY__
#define PER_CPU_VAR(name) name(%rip)
#define UNWIND_HINT_REGS
#define PTREGS_SIZE (SS + 8)

#define REGSAVE_nonce 0
#define REGSAVE_stash 8
#define REGSAVE_next_gap 16
#define X86_top_of_stack 0
#define X86_current_task 8
#define TASK_regs_gap 0

#include "arch/x86/entry/regsave_macros.S"

.macro PUSH_IRET_FRAME rsp:req
	pushq	$0
	pushq	\rsp
	pushq	%r11
	pushq	$0
	pushq	%rcx
	pushq	%rax
.endm

	.text
	.globl plain_save, unique_save, shared_nonce_save
plain_save:
	movq	%rsp, PER_CPU_VAR(regsave_cpu + REGSAVE_stash)
	movq	PER_CPU_VAR(pcpu_hot + X86_top_of_stack), %rsp
	PUSH_IRET_FRAME PER_CPU_VAR(regsave_cpu+REGSAVE_stash)
	.irp reg, rdi, rsi, rdx, rcx, rax, r8, r9, r10, r11, rbx, rbp, r12, r13, r14, r15
	pushq	%\reg
	.endr
	.irp reg, r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi
	popq	%\reg
	.endr
	movq	4*8(%rsp), %rsp
	ret

.macro SAVE_AND_RESTORE nonce:req
	STASH_REG %rsp
	LOAD_FRAME_TOP %rsp
	PUSH_IRET_FRAME PER_CPU_VAR(regsave_cpu+REGSAVE_stash)
	PUSH_REGS nonce=\nonce
	PUBLISH_FRAME %rsp
	POP_REGS
	movq	RSP-ORIG_RAX(%rsp), %rsp
	ret
.endm

unique_save:
	SAVE_AND_RESTORE cpu
shared_nonce_save:
	SAVE_AND_RESTORE shared

	.section .note.GNU-stack, "", @progbits
