// build: c++ -O2 -pthread
// Asynchronous cancellation unwinds from wherever a thread happens to be: here in pushes, pops, a PLT and
// the rare paths that masked bytes take.
#include <cstdio>
#include <cstring>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

static int unwound;
static sem_t started;

struct Counted {
    ~Counted() { unwound++; }
};

__attribute__((noipa)) static long stir(volatile char *bytes, long depth)
{
    bytes[depth] = bytes[depth + 1] + 1;
    return depth == 0 ? strnlen(const_cast<char *>(bytes), 4) : stir(bytes, depth - 1) * bytes[depth] % 251;
}

__attribute__((noipa)) static void spin(char *bytes)
{
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, nullptr);
    for (;;)
        stir(bytes, 5);
}

static void *work(void *)
{
    Counted counted;
    char bytes[16];
    getentropy(bytes, sizeof bytes);
    sem_post(&started);
    spin(bytes);
    return nullptr;
}

int main()
{
    sem_init(&started, 0, 0);
    for (int round = 0; round < 100; round++) {
        pthread_t thread;
        pthread_create(&thread, nullptr, work, nullptr);
        sem_wait(&started);
        usleep(200);
        pthread_cancel(thread);
        pthread_join(thread, nullptr);
    }
    std::printf("%d threads unwound\n", unwound);
}
