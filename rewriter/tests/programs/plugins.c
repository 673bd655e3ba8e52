// build: cc -O2
// build: musl-gcc -O2
// build: cc -O2 -no-pie -fno-pie
// plugin: cc -O2 -shared -fPIC -DPLUGIN -mtls-dialect=gnu2
#include <stdio.h>

#ifdef PLUGIN
static __thread int calls = 40;

double scale(double value, int (*report)(const char *))
{
    report("in the plugin");
    return value * ++calls;
}
#else
#include <dlfcn.h>

int main(int count, char **arguments)
{
    for (int round = 0; round < 3; round++) {
        void *plugin = dlopen(arguments[1], RTLD_LAZY);
        double (*scale)(double, int (*)(const char *)) = dlsym(plugin, "scale");
        printf("%g\n", scale(1.5, puts));
        printf("%g\n", scale(2.5, puts));
        dlclose(plugin);
    }
}
#endif
