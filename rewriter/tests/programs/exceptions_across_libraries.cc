// build: c++ -O2 -rdynamic
// plugin: c++ -O2 -shared -fPIC -DPLUGIN -fuse-ld=gold
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <stdexcept>

struct Noisy {
    const char *name;
    ~Noisy() { std::printf("unwound %s, %d in flight\n", name, std::uncaught_exceptions()); }
};

struct Refusal : std::runtime_error {
    using runtime_error::runtime_error;
};

#ifdef PLUGIN
extern "C" void relay(void (*callback)())
{
    Noisy noisy{"plugin"};
    try {
        callback();
    } catch (const Refusal &) {
        std::throw_with_nested(std::logic_error("wrapped in the plugin"));
    }
}
#else
#include <dlfcn.h>

struct ThrowsWhileUnwinding {
    ~ThrowsWhileUnwinding()
    {
        try {
            throw 1.5;
        } catch (double inner) {
            std::printf("caught %g during another\n", inner);
        }
    }
};

static void explain(const std::exception &error)
{
    std::puts(error.what());
    try {
        std::rethrow_if_nested(error);
    } catch (const std::exception &cause) {
        explain(cause);
    }
}

static void through_the_c_library()
{
    ThrowsWhileUnwinding guard;
    int numbers[] = {2, 1};
    std::qsort(numbers, 2, sizeof(int), [](const void *, const void *) -> int { throw Refusal("no order"); });
}

int main(int, char **arguments)
{
    auto relay = reinterpret_cast<void (*)(void (*)())>(dlsym(dlopen(arguments[1], RTLD_NOW), "relay"));
    std::exception_ptr kept;
    for (auto callback : {through_the_c_library, +[] { throw 7; }}) {
        try {
            Noisy noisy{"main"};
            relay(callback);
        } catch (const std::exception &error) {
            explain(error);
        } catch (...) {
            kept = std::current_exception();
        }
    }
    try {
        std::rethrow_exception(kept);
    } catch (int number) {
        std::printf("kept %d\n", number);
    }
    std::set_terminate([] { std::puts("terminated"), std::exit(0); });
    [&]() noexcept { relay([] { throw 8; }); }();
}
#endif
