// build: cc -O2
// stops: ioctl 0x7e7e, which cfx does not support
#include <stdio.h>
#include <sys/ioctl.h>

int main(void)
{
    char argument[8];
    printf("%d\n", ioctl(1, 0x7e7e, argument));
}
