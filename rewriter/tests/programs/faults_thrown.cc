// build: c++ -O2 -fnon-call-exceptions
// build: c++ -O2 -fnon-call-exceptions -static
// Unwinding through a signal frame, whose address is an original one.
#include <csignal>
#include <cstdio>

struct Noisy {
    ~Noisy() { std::puts("unwound"); }
};

static void thrower(int signal) { throw signal; }

__attribute__((noipa)) static int quotient(int *dividend, int divisor)
{
    Noisy noisy;
    return *dividend / divisor;
}

int main()
{
    struct sigaction action = {};
    action.sa_handler = thrower, action.sa_flags = SA_NODEFER;
    sigaction(SIGSEGV, &action, nullptr), sigaction(SIGFPE, &action, nullptr);
    int twelve = 12;
    for (int round = 0; round < 4; round++) {
        try {
            std::printf("%d\n", quotient(round % 2 ? &twelve : nullptr, round - 1));
        } catch (int signal) {
            std::printf("caught %d in round %d\n", signal, round);
        }
    }
}
