// build: cc -O2
// stops: its argument holds a pointer
#include "show.h"
#include <sys/ioctl.h>

int main(void)
{
    struct { long length; const char *bytes; } argument = {5, "bytes"};
    SHOW(ioctl(1, _IOW('~', 1, argument), &argument));
}
