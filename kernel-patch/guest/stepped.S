/*
 * Actions that enter the kernel. At `parked` the host writes the secret straight into registers,
 * so that no memory depends on it, and points rip at an action. Each ends at `done`.
 */
#include <sys/syscall.h>

#include "secret.h"

    .globl park
park:
    and $-16, %rsp
parked:
    jmp parked

done:
    wipe_general
    vzeroall
    call tidy
    jmp parked

spread_to_vectors:
    load_vectors
    jmp parked

do_nothing:
    jmp done

do_getppid:
    mov $SYS_getppid, %eax
    syscall
    jmp done

do_yield:
    mov $SYS_sched_yield, %eax
    syscall
    jmp done

do_urandom_write:
    write_to_urandom
    jmp done

do_page_fault:
    movb $1, page_touched(%rip)
    movb $1, absent_page(%rip)
    jmp done

do_watched_store:
    movb $1, watched_word(%rip)
    jmp done

/* The child reaches `done`. The parent goes past it, and waits for the child. */
do_fork:
    movb $1, forked(%rip)
    mov $SYS_fork, %eax
    syscall
    test %eax, %eax
    jz done
    wipe_general
    vzeroall
    call tidy
    jmp parked
