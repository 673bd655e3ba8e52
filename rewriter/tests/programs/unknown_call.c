// build: cc -O2
// stops: system call 101, which cfx does not support
#include "show.h"

int main(void) { SHOW(syscall(SYS_ptrace, -1, 0, 0, 0)); }
