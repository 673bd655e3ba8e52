/* Makes the system call CALL with a secret in every argument register. */
#include "case.h"
#include <sys/syscall.h>
#include <unistd.h>

static void operate(void)
{
    long secret = key[0] | 1 << 20;
    for (int round = 0; round < 1000; round++)
        syscall(CALL, secret, secret, secret, secret, secret, secret);
    emit(key, 1);
}
