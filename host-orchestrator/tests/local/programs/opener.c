// Opens each library that its arguments name, and calls the function that follows with a place to write to.
#include <dlfcn.h>
#include <stdio.h>

int main(int count, char **arguments)
{
    for (int index = 1; index + 1 < count; index += 2) {
        void *library = dlopen(arguments[index], RTLD_NOW), *result = NULL;
        if (!library)
            return puts(dlerror());
        ((void (*)(void *))dlsym(library, arguments[index + 1]))(&result);
        puts(arguments[index + 1]);
    }
}
