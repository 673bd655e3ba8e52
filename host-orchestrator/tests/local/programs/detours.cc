// Takes a secret along each detour, and then stores it back and forth ROUNDS times.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <cerrno>

#define CHECK(condition) ((condition) || (fprintf(stderr, "line %d: %m\n", __LINE__), _exit(1), 0))

enum { ROUNDS = 10000 };

static uint64_t key;
static volatile uint64_t carried;

static __attribute__((noinline)) void flicker(uint64_t secret, volatile uint64_t *place = nullptr)
{
    static volatile uint64_t block;
    for (int round = 0; round < ROUNDS; round++)
        *(place ? place : &block) = secret + round % 2;
}

static void wait_for_child()
{
    int status;
    CHECK(wait(&status) > 0 && status == 0);
}

static sigjmp_buf escape;
static volatile sig_atomic_t ticks;

static void signals()
{
    static char stack[1 << 16];
    stack_t alternate = {stack, 0, sizeof stack};
    struct sigaction action = {};
    action.sa_flags = SA_ONSTACK;
    action.sa_handler = [](int number) {
        carried = key;
        ticks = ticks + 1;
        if (number == SIGSEGV)
            siglongjmp(escape, 1);
    };
    CHECK(sigaltstack(&alternate, nullptr) == 0);
    CHECK(sigaction(SIGALRM, &action, nullptr) == 0 && sigaction(SIGSEGV, &action, nullptr) == 0);
    ualarm(2000, 0);
    while (!ticks)
        ;
    flicker(carried);
    carried = 0;
    if (!sigsetjmp(escape, 1))
        *(volatile char *)mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) = 1;
    flicker(carried);
}

static void contexts()
{
    static ucontext_t caller, coroutine;
    static char stack[1 << 16];
    getcontext(&coroutine);
    coroutine.uc_stack = {stack, 0, sizeof stack};
    coroutine.uc_link = &caller;
    makecontext(&coroutine, [] {
        uint64_t secret = *(volatile uint64_t *)&key;
        swapcontext(&coroutine, &caller);
        flicker(secret);
    }, 0);
    swapcontext(&caller, &coroutine);
    swapcontext(&caller, &coroutine);
}

struct Guard {
    uint64_t secret;
    ~Guard() { flicker(secret); }
};

static volatile long sleeper;

// A cancellation that comes before `pause` takes another way through libc, which the analysis may not have seen.
static void wait_for_pause()
{
    while (!sleeper)
        usleep(1000);
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%ld/syscall", sleeper);
    for (long call = -1; call != SYS_pause; usleep(1000)) {
        FILE *state = fopen(path, "r");
        CHECK(state);
        if (fscanf(state, "%ld", &call) != 1)
            call = -1;
        fclose(state);
    }
}

static void unwinding()
{
    try {
        throw key;
    } catch (uint64_t secret) {
        flicker(secret);
    }
    pthread_t thread;
    void *result;
    CHECK(pthread_create(&thread, nullptr, [](void *) -> void * {
        sleeper = gettid();
        Guard guard{key};
        for (;;)
            pause();
    }, nullptr) == 0);
    wait_for_pause();
    CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
}

static void plugin()
{
    auto checksum = (unsigned long (*)(unsigned long, void *, unsigned))dlsym(dlopen("libz.so.1", RTLD_NOW), "crc32");
    flicker(checksum(0, &key, sizeof key));
}

static void moved_mapping()
{
    auto words = (uint64_t *)mmap(nullptr, 8, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *words = key;
    flicker(*(uint64_t *)mremap(words, 8, 4ul << 30, MREMAP_MAYMOVE));
}

// Where the mapping can have no masks, only the secret's way through it is tested.
static void shared_memory(void *mapping, bool has_masks)
{
    CHECK(mapping != MAP_FAILED);
    auto shared = (volatile uint64_t *)mapping;
    if (fork() == 0) {
        *shared = key;
        _exit(0);
    }
    wait_for_child();
    flicker(*shared, has_masks ? shared : nullptr);
}

static void children()
{
    char word[] = "child", *arguments[] = {word, word, nullptr};
    int ends[2];
    CHECK(pipe(ends) == 0 && dup2(ends[0], 0) == 0);
    CHECK(write(ends[1], &key, sizeof key) > 0 && write(ends[1], &key, sizeof key) > 0);
    pid_t child;
    CHECK(posix_spawn(&child, "detours", nullptr, nullptr, arguments, environ) == 0);
    wait_for_child();
    if (fork() == 0)
        CHECK(fexecve(open("detours", O_RDONLY | O_CLOEXEC), arguments, environ) == 0);
    wait_for_child();
}

static void filtered()
{
    sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fstat, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOTTY),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    sock_fprog filter = {4, rules};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    uint64_t secret, status[32];
    CHECK(syscall(SYS_fstat, 0, status) == -1 && errno == ENOTTY);
    CHECK(read(open("key1", O_RDONLY), &secret, sizeof secret) == sizeof secret);
    flicker(secret);
}

#ifdef SHARED_FILES
static void shared_files()
{
    int file = memfd_create("shared", 0), segment = shmget(IPC_PRIVATE, 8, 0600);
    CHECK(ftruncate(file, 8) == 0);
    shared_memory(mmap(nullptr, 8, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), false);
    void *attached = shmat(segment, nullptr, 0);
    CHECK(shmctl(segment, IPC_RMID, nullptr) == 0);
    shared_memory(attached, false);
}
#endif

int main(int argc, char **)
{
    CHECK(read(argc > 1 ? 0 : open("key1", O_RDONLY), &key, sizeof key) == sizeof key);
    if (argc > 1)
        return flicker(key), 0;
#ifdef SHARED_FILES
    return shared_files(), 0;
#endif
    signals();
    contexts();
    unwinding();
    plugin();
    shared_memory(mmap(nullptr, 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), true);
    moved_mapping();
    children();
    filtered();
    puts("done");
}
