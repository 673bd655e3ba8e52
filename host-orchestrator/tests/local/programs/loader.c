// Calls `describe` in each module that it is given. With -DNAME=..., this is such a module.
#ifdef NAME
const char *describe(void) { return NAME; }
#else
#include <dlfcn.h>
#include <stdio.h>

int main(int count, char **arguments)
{
#ifdef FOLDER
    puts(FOLDER);
#endif
    while (--count > 0) {
        void *module = dlopen(*++arguments, RTLD_NOW);
        if (!module)
            return 3;
        puts(((const char *(*)(void))dlsym(module, "describe"))());
        dlclose(module);
    }
}
#endif
