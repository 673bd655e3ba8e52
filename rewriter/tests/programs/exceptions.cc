// build: c++ -O2
// build: c++ -O0 -static
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

struct Noisy {
    int depth;
    ~Noisy() { std::printf("unwound %d\n", depth); }
};

__attribute__((noinline)) static void descend(int depth, int kind)
{
    Noisy noisy{depth};
    std::string held(100, 'x');
    if (depth > 0)
        descend(depth - 1, kind);
    else if (kind == 0)
        throw std::runtime_error("thrown here");
    else if (kind == 1)
        std::vector<int>().at(3);
    else
        throw kind;
}

int main()
{
    for (int kind = 0; kind < 3; kind++) {
        try {
            try {
                descend(3, kind);
            } catch (const std::out_of_range &) {
                std::puts("out of range, thrown on");
                throw;
            }
        } catch (const std::exception &error) {
            std::puts(error.what());
        } catch (int number) {
            std::printf("caught %d\n", number);
        }
    }
}
