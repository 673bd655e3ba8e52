// build: c++ -O2 -fnon-call-exceptions
// build: c++ -O0 -fnon-call-exceptions
// build: c++ -O2 -fnon-call-exceptions -static
// A handler throws from a faulting instruction, and the landing pad needs registers that nothing else does.
#include <csignal>
#include <cstdio>
#include <sys/mman.h>
#include <unistd.h>

struct Noisy {
    long value;
    ~Noisy() { std::printf("unwound %ld\n", value); }
};

template <typename Fault>
__attribute__((noinline)) static long guarded(long a, long b, long c, long d, long e, Fault fault)
{
    try {
        return fault(a);
    } catch (int signal) {
        return signal + 3 * a + 5 * b + 7 * c + 11 * d + 13 * e;
    }
}

int main(int count, char **)
{
    struct sigaction action = {};
    action.sa_handler = [](int signal) { throw signal; };
    action.sa_flags = SA_NODEFER;
    sigaction(SIGSEGV, &action, nullptr);
    sigaction(SIGFPE, &action, nullptr);

    // What is read from the kernel is masked, so a store of one byte there takes a rare path.
    auto masked = static_cast<char *>(mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    getentropy(masked, 64);
    mprotect(masked, 4096, PROT_READ);
    volatile long *volatile nowhere = nullptr;
    volatile long zero = 0;

    auto check = [&](auto fault) { std::printf("%ld\n", guarded(count, count + 1, count + 2, count + 3, count + 4, fault)); };
    check([=](long a) { return *nowhere + a; });
    check([=](long a) { return *nowhere = a, a; });
    check([=](long a) { return *nowhere = *nowhere + a, a; });
    check([=](long a) { return masked[1] = a, a; });
    check([=](long a) { return masked[2] += a, a; });
    check([&](long a) { return (a + 100) / zero; });
    check([=](long a) {
        Noisy noisy{a * 17};
        return *nowhere;
    });
}
