/* Hot code for comparing the analyzer with its reference. Every run does the same to the same addresses.
 *
 * `traffic random` makes seeded accesses of every size and alignment, between which it faults, forks,
 * changes its mappings and at last starts a thread. `traffic masked` does so with masks, as a hardened
 * program does. `traffic sodium` signs and encrypts with Debian's libsodium.
 */
#include <asm/prctl.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sodium.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : abort())

enum { PAGE = 4096, PAGES = 4, ROUNDS = 20000 };

static uint8_t *const memory = (uint8_t *)0x20000000;
static uint8_t key[64];
static uint64_t seed = 1;
static int is_masked;

static uint64_t draw(void)
{
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return seed >> 24;
}

/* Near the ends of pages, so that accesses meet each other and cross from page to page. */
static uint8_t *somewhere(void)
{
    return memory + (1 + draw() % (PAGES - 1)) * PAGE - 96 + draw() % 160;
}

/* Few different values, so that blocks repeat. */
static const uint8_t *something(void)
{
    static const uint8_t public[64];
    static const void *const pointers[8] = {memory, memory + 8, public, memory + PAGE};
    switch (draw() % 8) {
    case 0: return key + draw() % 4;
    case 1: return somewhere();
    case 2: return somewhere() + (key[draw() % 64] & 7);
    case 3: return (const uint8_t *)pointers + (key[draw() % 64] & 8);
    default: return public;
    }
}

#define COPY(move, reg)                                                                                    \
    do {                                                                                                   \
        if (is_masked && draw() % 4)                                                                       \
            __asm__ volatile(move " (%1), %%" reg "\n" move " %%" reg ", %%gs:(%0)"                        \
                             :                                                                             \
                             : "r"(to), "r"(masks + draw() % 8)                                            \
                             : "rax", "xmm0", "memory");                                                   \
        __asm__ volatile(move " (%1), %%" reg "\n" move " %%" reg ", (%0)"                                 \
                         :                                                                                 \
                         : "r"(to), "r"(from)                                                              \
                         : "rax", "xmm0", "memory");                                                       \
    } while (0)

static void *traffic(void *unused)
{
    static const uint8_t masks[40] = {[6] = 1, 2, 3, 4, 5, 6, 7, 8};
    for (int round = 0; round < ROUNDS; round++) {
        const uint8_t *from = something();
        uint8_t *to = somewhere();
        if (draw() % 2)
            to -= (uintptr_t)to % 8;
        /* A pointer that a secret offsets, and one that is itself secret. */
        if (draw() % 16 == 0)
            to += key[round % 64] & 3;
        if (draw() % 16 == 0)
            to = (uint8_t *)((uintptr_t)to ^ (key[round % 64] & 4));
        switch (draw() % 10) {
        case 0: COPY("movb", "al"); break;
        case 1: COPY("movw", "ax"); break;
        case 2: COPY("movl", "eax"); break;
        case 3: COPY("movq", "rax"); break;
        case 4: COPY("movups", "xmm0"); break;
        case 5: COPY("vmovups", "ymm0"); break;
        case 6: __asm__ volatile("addl %1, (%0)" : : "r"(to), "r"(*from & 1) : "memory", "cc"); break;
        case 7: __atomic_exchange_n(to, *from, __ATOMIC_RELAXED); break;
        case 8: {
            uint64_t count = draw() % 24;
            __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
            break;
        }
        default: __asm__ volatile("movq %1, (%0)" : : "r"(to), "r"(memory) : "memory");
        }
        if (round % 500 == 499)
            REQUIRE(!mprotect(memory + draw() % PAGES * PAGE, PAGE, draw() % 2 ? PROT_READ : PROT_NONE));
    }
    REQUIRE(!mprotect(memory, PAGES * PAGE, PROT_READ | PROT_WRITE));
    return unused;
}

static void allow(int number, siginfo_t *info, void *context)
{
    REQUIRE(!mprotect((void *)((uintptr_t)info->si_addr & -PAGE), PAGE, PROT_READ | PROT_WRITE));
}

static void map(uint8_t *at, int pages, int kind)
{
    REQUIRE(mmap(at, pages * PAGE, PROT_READ | PROT_WRITE, kind | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == at);
}

static void random_traffic(void)
{
    REQUIRE(!sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = allow, .sa_flags = SA_SIGINFO}, NULL));
    map(memory, PAGES, MAP_PRIVATE);
    if (is_masked) {
        map(memory + SHADOW_BASE, PAGES, MAP_PRIVATE);
        syscall(SYS_arch_prctl, ARCH_SET_GS, SHADOW_BASE);
    }
    traffic(NULL);
    map(memory + PAGE, 1, MAP_PRIVATE);
    map(memory + 3 * PAGE, 1, MAP_SHARED);
    int status;
    pid_t child = fork();
    if (!child) {
        traffic(NULL);
        _exit(0);
    }
    REQUIRE(waitpid(child, &status, 0) == child && !status);
    traffic(NULL);
    pthread_t thread;
    REQUIRE(!pthread_create(&thread, NULL, traffic, NULL) && !pthread_join(thread, NULL));
}

static void sodium(void)
{
    static uint8_t public[32], secret[64], message[2048], output[2100];
    /* The canary lies in blocks of the stack, and differs from run to run. */
    __asm__ volatile("movq $0x5ca1ab00, %%fs:0x28" : : : "memory");
    for (int round = 0; round < 4; round++) {
        REQUIRE(!crypto_sign_seed_keypair(public, secret, key + round));
        REQUIRE(!crypto_sign_detached(output, NULL, message, 100, secret));
        REQUIRE(!crypto_scalarmult_base(public, key));
        REQUIRE(!crypto_secretbox_easy(output + round, message, sizeof message, message, key));
    }
    exit(0);
}

int main(int argc, char **argv)
{
    static _Alignas(64) uint8_t stack[1 << 18];
    static ucontext_t outer, inner;
    REQUIRE(argc == 2 && read(open("key", O_RDONLY), key, sizeof key) == sizeof key);
    is_masked = !strcmp(argv[1], "masked");
    REQUIRE(!getcontext(&inner));
    inner.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    inner.uc_link = &outer;
    makecontext(&inner, strcmp(argv[1], "sodium") ? random_traffic : sodium, 0);
    return swapcontext(&outer, &inner);
}
