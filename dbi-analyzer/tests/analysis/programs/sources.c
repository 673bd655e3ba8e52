/* Where secrets come from, and what takes them away. */
#include <arpa/inet.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>

#include "probe.h"

static char buffer[256];

static void files(void)
{
    CHECK(link("key", "other name") == 0);
    int file = dup(open("./other name", O_RDONLY));
    CHECK(read(file, buffer + 1, 3) == 3);
    PUBLIC(buffer);
    SECRET(buffer + 1);
    SECRET(buffer + 3);
    PUBLIC(buffer + 4);

    CHECK(pread(file, buffer + 8, 32, 60) == 4);
    SECRET(buffer + 11);
    PUBLIC(buffer + 12);

    struct iovec parts[] = {{buffer + 16, 1}, {buffer + 32, 100}};
    CHECK(readv(file, parts, 2) == 61);
    SECRET(buffer + 16);
    PUBLIC(buffer + 17);
    SECRET(buffer + 91);
    PUBLIC(buffer + 92);

    char *mapped = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, file, 0);
    SECRET(mapped + 63);
    PUBLIC(mapped + 64);

    CHECK(dup2(open("/dev/zero", O_RDONLY), file) == file && read(file, buffer + 1, 1) == 1);
    PUBLIC(buffer + 1);
    SECRET(buffer + 2);
}

static void replaced_file(void)
{
    CHECK(write(creat("new", 0600), "x", 1) == 1 && rename("new", "key") == 0);
    int file = open("key", O_RDONLY);
    CHECK(unlink("key") == 0 && read(file, buffer, 1) == 1);
    SECRET(buffer);
}

/* Sends a byte each way over a new connection, into buffer[0] at the server and buffer[1] at the client. */
static void exchange(int listener)
{
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    CHECK(getsockname(listener, (void *)&address, &length) == 0);
    int client = socket(address.ss_family, SOCK_STREAM, 0);
    CHECK(connect(client, (void *)&address, length) == 0);
    int server = accept(listener, NULL, NULL);
    struct msghdr message = {.msg_iov = &(struct iovec){buffer, 1}, .msg_iovlen = 1};
    CHECK(write(client, "a", 1) == 1 && recvmsg(server, &message, 0) == 1);
    CHECK(write(server, "b", 1) == 1 && recv(client, buffer + 1, 1, 0) == 1);
}

static int listen_at(const char *path)
{
    struct sockaddr_un address = {AF_UNIX};
    strcpy(address.sun_path, path);
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(bind(listener, (void *)&address, sizeof address) == 0 && listen(listener, 1) == 0);
    return listener;
}

/* Standard input is a listening TCP socket. */
static void sockets(void)
{
    exchange(listen_at("agent"));
    SECRET(buffer);
    PUBLIC(buffer + 1);
    exchange(listen_at("other"));
    PUBLIC(buffer);
    exchange(0);
    SECRET(buffer);
    PUBLIC(buffer + 1);
}

/* The socket's relative name no longer leads to it. */
static void moved_daemon(void)
{
    int listener = listen_at("agent"), client = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(connect(client, (void *)&(struct sockaddr_un){AF_UNIX, "agent"}, sizeof(struct sockaddr_un)) == 0);
    CHECK(chdir("/") == 0 && write(client, "a", 1) == 1 && read(accept(listener, NULL, NULL), buffer, 1) == 1);
    SECRET(buffer);
}

static void descriptor(void)
{
    int copy = dup(0);
    CHECK(read(copy, buffer, 1) == 1);
    SECRET(buffer);
    CHECK(dup2(open("/dev/zero", O_RDONLY), 0) == 0 && read(0, buffer, 1) == 1);
    PUBLIC(buffer);
}

static void draw(void)
{
    CHECK(getrandom(buffer, 16, 0) == 16);
    CHECK(read(open("/dev/urandom", O_RDONLY), buffer + 16, 1) == 1);
    CHECK(read(open("/dev/random", O_RDONLY), buffer + 17, 1) == 1);
    __asm__ volatile("rdrand %%rax; mov %%rax, %0" : "=m"(buffer[24]) : : "rax", "cc", "memory");
}

static void randomness(void)
{
    char own[8];
    CHECK(getrandom(own, 8, GRND_NONBLOCK) == 8);
    SECRET(own);

    /* malloc keeps its key in the second word of a freed chunk. */
    char *volatile chunk = malloc(32);
    free(chunk);
    PUBLIC(chunk + 8);

    draw();
    SECRET(buffer + 15);
    SECRET(buffer + 16);
    SECRET(buffer + 17);
    SECRET(buffer + 31);
}

static void public_randomness(void)
{
    draw();
    for (int at = 0; at < 32; at++)
        PUBLIC(buffer + at);
}

static void markers(void)
{
    cfx_classify(buffer + 1, 200);
    cfx_declassify(buffer + 100, 1);
    PUBLIC(buffer);
    SECRET(buffer + 99);
    PUBLIC(buffer + 100);
    SECRET(buffer + 200);
    PUBLIC(buffer + 201);
}

static void kernel_writes(void)
{
    cfx_classify(buffer, sizeof buffer);
    CHECK(stat(".", (struct stat *)buffer) == 0);
    PUBLIC(buffer + sizeof(struct stat) - 1);
    SECRET(buffer + sizeof(struct stat));
    CHECK(stat("missing", (struct stat *)(buffer + sizeof buffer - sizeof(struct stat))) != 0);
    SECRET(buffer + sizeof buffer - 1);

    /* DynamoRIO answers this one itself. */
    CHECK(syscall(SYS_rt_sigprocmask, 0, NULL, buffer + 200, 8) == 0);
    PUBLIC(buffer + 207);

    int access = PROT_READ | PROT_WRITE, flags = MAP_PRIVATE | MAP_ANONYMOUS;
    char *pages = mmap(NULL, 4 * 4096, access, flags, -1, 0);
    cfx_classify(pages + 1, 3 * 4096 - 1);
    CHECK(mremap(pages, 4096, 4096, MREMAP_MAYMOVE | MREMAP_FIXED, pages + 3 * 4096) != MAP_FAILED);
    PUBLIC(pages + 3 * 4096);
    SECRET(pages + 3 * 4096 + 1);
    CHECK(mmap(pages + 4096, 4096, access, flags | MAP_FIXED, -1, 0) != MAP_FAILED);
    PUBLIC(pages + 4096);
    SECRET(pages + 2 * 4096);
    CHECK(madvise(pages + 2 * 4096, 4096, MADV_DONTNEED) == 0);
    PUBLIC(pages + 2 * 4096);

    sbrk(4096);
    char *heap = sbrk(8192);
    cfx_classify(heap, 8192);
    CHECK(brk(heap) == 0 && sbrk(8192) == heap);
    PUBLIC(heap + 8191);
}

static char *first_byte(const char *path)
{
    CHECK(read(open(path, O_RDONLY), buffer, 1) == 1);
    return buffer;
}

static void folder(void)
{
    CHECK(mkdir("keys/deep", 0700) == 0 && link("key", "keys/deep/one") == 0);
    CHECK(write(creat("outside", 0600), "a", 1) == 1 && symlink("../outside", "keys/link") == 0);
    CHECK(write(creat("keys beside", 0600), "a", 1) == 1);
    SECRET(first_byte("keys/deep/one"));
    SECRET(first_byte("keys/link"));
    PUBLIC(first_byte("keys beside"));
}

static void variables(void)
{
    SECRET(getenv("PASSWORD"));
    SECRET(getenv("PASSWORD") + 6);
    PUBLIC(getenv("PASSWORD") - 1);
    PUBLIC(getenv("PASSWORD_FILE"));
}

int main(int argc, char **argv)
{
    CASE(files);
    CASE(replaced_file);
    CASE(folder);
    CASE(variables);
    CASE(sockets);
    CASE(moved_daemon);
    CASE(descriptor);
    CASE(randomness);
    CASE(public_randomness);
    CASE(markers);
    CASE(kernel_writes);
    return 2;
}
