/* Each scenario prints which of its inputs are masked. It finds the masks through /proc/self/mem, where
 * they are out of the program's own reach. */
#include "../../../include/cfx.h"
#include "../programs/show.h"
#include <spawn.h>
#include <sys/random.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <ucontext.h>

extern char **environ;
static _Alignas(64) char buffer[64], key[64];
static char **words;

static void read_masks(const void *address, unsigned char *masks, size_t length)
{
    int memory = MUST(open("/proc/self/mem", O_RDONLY));
    MUST(pread(memory, masks, length, (unsigned long)address + SHADOW_BASE));
    close(memory);
}

static void tell(const char *what, const void *address, size_t length)
{
    unsigned char masks[64];
    size_t tagged = 0;
    read_masks(address, masks, length);
    for (size_t at = 0; at < length; at++)
        tagged += masks[at] >> 7;
    SAY("%s %s\n", what, tagged == length ? "secret" : tagged ? "mixed" : "public");
}

static void tell_input(const char *what, int from)
{
    tell(what, buffer, MUST(read(from, buffer, 16)));
}

static void tell_file(const char *path)
{
    tell_input(path, MUST(open(path, O_RDONLY)));
}

static void files(void)
{
    for (char **path = words + 2; *path; path++)
        if (**path != '-')
            tell_file(*path);
}

static void ways_to_read(void)
{
    int file = MUST(open("key", O_RDONLY));
    tell("pread", buffer, MUST(pread(file, buffer, 64, 0)));
    MUST(readv(dup(file), (struct iovec[]){{key + 3, 2}, {key + 17, 40}}, 2));
    tell("readv", key + 17, 40), tell("beside", key + 5, 12);
    for (int sharing = MAP_SHARED; sharing <= MAP_PRIVATE; sharing++) {
        char *mapped = mmap(NULL, 3 * PAGE, PROT_READ, sharing, file, 0);
        tell("mmap", mapped, 64);
        MUST(madvise(mapped, PAGE, MADV_DONTNEED));
        tell("dropped", mapped, 64);
        SAY("%s\n", memcmp(mapped, buffer, 64) ? "changed" : "same");
    }
    /* Public input over a part of a granule leaves the rest secret, and over all of it leaves no mask. */
    MUST(read(open("data", O_RDONLY), buffer + 5, 11));
    tell("before", buffer, 5), tell("over", buffer + 5, 11);
    unsigned long mask;
    read_masks(buffer + 8, (unsigned char *)&mask, 8);
    SAY("mask %lx\n", mask);
}

static void randomness(void)
{
    tell("getrandom", buffer, MUST(getrandom(buffer, 32, 0)));
    tell_file("/dev/urandom"), tell_file("/dev/zero");
    char *chunk = malloc(32);
    __asm__ volatile("" : "+r"(chunk) : : "memory");
    const char *where = chunk;
    __asm__ volatile("" : "+r"(where));
    free(chunk);
    tell("freed", where + 8, 8);
}

static void own_objects(void)
{
    int ends[2], file = MUST(open("cache", O_RDWR | O_CREAT | O_EXCL, 0600));
    cfx_classify(key, 16);
    MUST(write(file, "public", 6));
    tell_file("cache");
    MUST(write(file, key, 16));
    tell_file("cache");
    MUST(pipe(ends));
    MUST(write(ends[1], "public", 6));
    tell_input("pipe", ends[0]);
    MUST(sendfile(ends[1], file, &(off_t){6}, 16));
    tell_input("sendfile", ends[0]);
    for (int is_pair = 0; is_pair < 2; is_pair++) {
        MUST(is_pair ? socketpair(AF_UNIX, SOCK_STREAM, 0, ends) : pipe(ends));
        /* The reader waits already when the secret is written. */
        if (MUST(fork()) == 0)
            usleep(20000), _exit(write(ends[1], key, 16) != 16);
        tell_input("child", ends[0]);
        wait(NULL);
    }
}

static void send_key(void)
{
    cfx_classify(key, 16);
    MUST(write(1, key, 16));
}

static void standard_input(void)
{
    tell_input("input", 0);
}

static void sockets(void)
{
    for (char **name = words + 2; *name; name++) {
        struct sockaddr_un address = {AF_UNIX};
        strcpy(address.sun_path, *name);
        int listener = socket(AF_UNIX, SOCK_STREAM, 0), client = socket(AF_UNIX, SOCK_STREAM, 0);
        MUST(bind(listener, (void *)&address, sizeof address)), listen(listener, 1);
        MUST(connect(client, (void *)&address, sizeof address));
        MUST(write(client, "request", 7));
        tell(*name, buffer, MUST(recv(MUST(accept(listener, NULL, NULL)), buffer, 16, 0)));
    }
}

static void strings(void)
{
    for (char **string = environ; *string; string++) {
        char *value = strchr(*string, '=') + 1, name[64] = "";
        memcpy(name, *string, value - 1 - *string);
        tell(name, value, 4);
    }
    for (char **word = words + 2; *word; word++)
        tell("argument", *word, 4);
}

static void starting_another(void)
{
    static char variable[] = "COPY=1234", argument[] = "5678";
    int ends[2];
    pid_t child;
    cfx_classify(variable + 5, 4), cfx_classify(argument, 4);
    MUST(posix_spawn(&child, words[0], NULL, NULL, (char *[]){"p", "strings", "open", argument, NULL},
                     (char *[]){"OTHER=open", variable, "PASSWORD=named", NULL}));
    wait(NULL);
    MUST(pipe(ends)), MUST(write(ends[1], argument, 4)), dup2(ends[0], 0);
    execle(words[0], "p", "standard_input", NULL, (char *[]){NULL});
}

static void in_handler(int signal, siginfo_t *info, void *context)
{
    ucontext_t *interrupted = context;
    tell("frame", &interrupted->uc_mcontext.gregs[REG_R12], 8);
    tell("place", &interrupted->uc_mcontext.gregs[REG_RSP], 16);
    unsigned *reserved = interrupted->uc_mcontext.fpregs->_xmm[13].element;
    SAY("%s\n", memcmp(reserved, key, 8) ? "lost" : "shown");
    if (signal == SIGUSR2)
        memcpy(&interrupted->uc_mcontext.gregs[REG_R13], key, 8), reserved[0] = 77;
}

static void signals(void)
{
    strcpy(key, "sesame!"), cfx_classify(key, 8);
    for (int signal = SIGUSR1; signal <= SIGUSR2; signal += SIGUSR2 - SIGUSR1) {
        sigaction(signal, &(struct sigaction){.sa_sigaction = in_handler, .sa_flags = SA_SIGINFO}, NULL);
        long number = SYS_kill;
        __asm__ volatile("mov (%3), %%r12; movq %%r12, %%xmm13; xor %%r13d, %%r13d; syscall;"
                         "mov %%r12, (%4); mov %%r13, 8(%4); movq %%xmm13, 16(%4)"
                         : "+a"(number) : "D"(getpid()), "S"(signal), "r"(key), "r"(buffer)
                         : "rcx", "r11", "r12", "r13", "xmm13", "memory");
        tell("kept", buffer, 8), tell("other", buffer + 8, 8), tell("vector", buffer + 16, 8);
        SAY("%.7s\n", buffer + 16 + (signal == SIGUSR2 ? 4 : 0));
    }
    SAY("%d\n", buffer[16]);
}

static void constants(void)
{
    static const char fixed[] = "a key in read-only memory";
    const char *volatile hidden = fixed;
    cfx_classify(fixed, 8);
    memcpy(buffer, hidden, 16);
    tell("copy", buffer, 8), tell("beside", buffer + 8, 8);
    SAY("%s\n", hidden);
}

static void scans(void)
{
    strcpy(key, "sesame!"), cfx_classify(key, 8);
    __asm__ volatile("mov (%0), %%rdx; pxor %%xmm0, %%xmm0; pmovmskb %%xmm0, %%eax; bsf %%rax, %%rdx; mov %%rdx, (%1);"
                     "movdqa (%0), %%xmm1; pcmpeqb %%xmm0, %%xmm1; pmovmskb %%xmm1, %%eax; bsf %%eax, %%eax; mov %%rax, 8(%1)"
                     : : "r"(key), "r"(buffer) : "rax", "rdx", "xmm0", "xmm1", "memory");
    tell("kept", buffer, 8), tell("length", buffer + 8, 8);
}

/* As compilers store two neighbouring fields at once, and take them apart again. */
static void packing(void)
{
    cfx_classify(key, 8);
    __asm__ volatile("movq (%0), %%xmm0; movq %1, %%xmm1; punpcklqdq %%xmm1, %%xmm0; movups %%xmm0, (%1);"
                     "pshufd $0x4e, %%xmm0, %%xmm1; movq %%xmm1, 16(%1); movhps %%xmm1, 24(%1)"
                     : : "r"(key), "r"(buffer) : "xmm0", "xmm1", "memory");
    tell("key", buffer, 8), tell("pointer", buffer + 8, 8);
    tell("pointer", buffer + 16, 8), tell("key", buffer + 24, 8);
}

/* Both only note their arguments. The first has the name of one of jemalloc's. */
__attribute__((noipa)) void mallocx(long size, long flags)
{
    ((volatile long *)buffer)[0] = size, ((volatile long *)buffer)[1] = flags;
}

__attribute__((noipa)) void no_allocator(long size)
{
    ((volatile long *)buffer)[2] = size;
}

static void allocators(void)
{
    cfx_classify(key, 8);
    mallocx(*(volatile long *)key, *(volatile long *)key), no_allocator(*(volatile long *)key);
    tell("size", buffer, 8), tell("flags", buffer + 8, 8), tell("other", buffer + 16, 8);
}

static void title(void)
{
    strcpy(key, "word"), cfx_classify(key, 4);
    memcpy(memcpy(words[0], "user ", 5) + 5, key, 5);
    MUST(read(open("/proc/self/cmdline", O_RDONLY), buffer, 10));
    SAY("%s\n", buffer);
}

int main(int count, char **arguments)
{
    words = arguments;
#define SCENARIO(name) if (!strcmp(arguments[1], #name)) name();
    SCENARIO(files) SCENARIO(ways_to_read) SCENARIO(randomness) SCENARIO(own_objects) SCENARIO(send_key)
    SCENARIO(standard_input) SCENARIO(sockets) SCENARIO(strings) SCENARIO(starting_another)
    SCENARIO(signals) SCENARIO(constants) SCENARIO(title) SCENARIO(scans) SCENARIO(packing)
    SCENARIO(allocators)
}
