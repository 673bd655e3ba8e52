/* What the kernel answers is public, even where the question was not. */
#include "case.h"
#include <sys/stat.h>

static void operate(void)
{
    static volatile uint8_t zero;
    static struct stat status;
    char path[] = {'/', key[0] & zero};
    for (int round = 0; round < 5; round++)
        REQUIRE(stat(path, &status) == 0);
    emit(&status.st_mode, sizeof status.st_mode);
}
