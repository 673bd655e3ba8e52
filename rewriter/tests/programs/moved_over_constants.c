// build: cc -O2
// stops: moves memory over a module's constants
#include "show.h"

static _Alignas(PAGE) const char constants[PAGE] = "constant";

int main(void)
{
    char *other = strcpy(anonymous(PAGE, READ_WRITE, MAP_PRIVATE), "moved");
    puts(mremap(other, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, constants));
}
