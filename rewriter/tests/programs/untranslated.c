// build: cc -O2
// stops: an instruction that cfx does not translate
#include <stdio.h>

int main(void)
{
    __asm__ volatile("enter $0, $1; leave" ::: "memory");
    puts("nested frames exist");
}
