/* Secrets that pass between processes. */
#include <errno.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "probe.h"

#define READ_WRITE (PROT_READ | PROT_WRITE)

static void wait_for_child(void)
{
    int status;
    CHECK(wait(&status) > 0 && status == 0);
}

#define IN_CHILD(...) \
    do { \
        if (fork() == 0) { \
            __VA_ARGS__; \
            _exit(0); \
        } \
        wait_for_child(); \
    } while (0)

/* The child alone reads the key. */
static void pass_through(char *written, char *read)
{
    IN_CHILD(read_key(); written[5] = key[0]);
    SECRET(read + 5);
    PUBLIC(read + 4);
    IN_CHILD(written[5] = 0);
    PUBLIC(read + 5);
}

static void mappings(void)
{
    char *anonymous = mmap(NULL, 8192, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pass_through(anonymous + 4096, anonymous + 4096);

    int file = memfd_create("shared", 0);
    CHECK(ftruncate(file, 4 << 20) == 0);
    char *whole = mmap(NULL, 4 << 20, READ_WRITE, MAP_SHARED, file, 0);
    char *part = mmap(NULL, 4096, PROT_READ, MAP_SHARED, file, 1 << 20);
    pass_through(whole + (1 << 20), part);
    part = mremap(part, 4096, 2 << 20, MREMAP_MAYMOVE);
    pass_through(whole + (2 << 20), part + (1 << 20));

    int segment = shmget(IPC_PRIVATE, 8192, 0600);
    char *one = shmat(segment, NULL, 0), *other = shmat(segment, NULL, SHM_RDONLY);
    CHECK(shmctl(segment, IPC_RMID, NULL) == 0);
    pass_through(one + 4096, other + 4096);

    /* Unmapping or dropping pages takes nothing from the others. */
    IN_CHILD(read_key(); *anonymous = key[0]; madvise(anonymous, 4096, MADV_DONTNEED); munmap(anonymous, 8192));
    SECRET(anonymous);
}

static void named_file(void)
{
    int file = open("shared", O_RDWR | O_CREAT, 0600);
    CHECK(ftruncate(file, 4096) == 0);
    char *mapped = mmap(NULL, 4096, READ_WRITE, MAP_SHARED, file, 0);
    read_key();
    mapped[1] = key[0];
    execl("/proc/self/exe", "sharing", "named_file_reader", NULL);
    abort();
}

static void named_file_reader(void)
{
    char *mapped = mmap(NULL, 4096, PROT_READ, MAP_SHARED, open("shared", O_RDONLY), 0);
    PUBLIC(mapped);
    SECRET(mapped + 1);
}

/* No one process stores a value twice. */
static void take_turns(int sharing)
{
    uint64_t *block = mmap(NULL, 4096, READ_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    read_key();
    for (int round = 0; round < 6; round++)
        IN_CHILD(*(volatile uint64_t *)block = *(uint64_t *)key + round % 2);
}

static void shared_block(void)
{
    take_turns(MAP_SHARED);
}

static void private_block(void)
{
    take_turns(MAP_PRIVATE);
}

static char *received(int descriptor)
{
    static char buffer[64];
    CHECK(read(descriptor, buffer, sizeof buffer) > 0);
    return buffer;
}

static void channels(void)
{
    int ends[2];
    CHECK(pipe(ends) == 0);
    IN_CHILD(read_key(); CHECK(write(ends[1], "public", 6) == 6));
    PUBLIC(received(ends[0]));
    IN_CHILD(read_key(); CHECK(write(ends[1], key, 6) == 6));
    SECRET(received(ends[0]));

    CHECK(pipe(ends) == 0 && sendfile(ends[1], open("key", O_RDONLY), NULL, 8) == 8);
    SECRET(received(ends[0]));

    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    IN_CHILD(read_key(); CHECK(writev(ends[1], &(struct iovec){key, 6}, 1) == 6));
    SECRET(received(ends[0]));
    CHECK(write(ends[0], "public", 6) == 6);
    PUBLIC(received(ends[1]));

    int file = memfd_create("nameless", 0);
    IN_CHILD(read_key(); CHECK(pwrite(file, key, 6, 0) == 6));
    SECRET(received(file));
    SECRET(mmap(NULL, 6, PROT_READ, MAP_PRIVATE, file, 0));

    IN_CHILD(read_key(); CHECK(write(creat("cache", 0600), key, 6) == 6));
    CHECK(rename("cache", "renamed") == 0);
    SECRET(received(open("renamed", O_RDONLY)));
    CHECK(write(creat("renamed", 0600), "public", 6) == 6);
    PUBLIC(received(open("renamed", O_RDONLY)));
    CHECK(write(file = creat("gone", 0600), received(open("key", O_RDONLY)), 1) == 1);
    CHECK(close(file) == 0 && unlink("gone") == 0 && write(creat("new", 0600), "public", 6) == 6);
    PUBLIC(received(open("new", O_RDONLY)));
}

static void started(char **argv)
{
    __asm__ volatile("started_with: testb $0, %0" : : "m"(*argv[2]) : "cc");
}

static void starts(char *self)
{
    read_key();
    char argument[] = {key[0], 0}, *arguments[] = {"sharing", "started", argument, NULL};
    pid_t child;
    CHECK(posix_spawn(&child, self, NULL, NULL, arguments, environ) == 0);
    wait_for_child();
    CHECK(posix_spawn(&child, "key", NULL, NULL, arguments, environ) == EACCES);
    IN_CHILD(fexecve(open(self, O_RDONLY | O_CLOEXEC), arguments, environ); abort());
    IN_CHILD(syscall(SYS_execveat, open("/", O_PATH), self + 1, arguments, environ, 0); abort());
    CHECK(syscall(SYS_execveat, open("/", O_PATH), "missing", arguments, environ, 0) == -1 && errno == ENOENT);

    /* Another user may be unable to reach the program where it was built. */
    int copy = open("copy", O_WRONLY | O_CREAT, 0755);
    CHECK(sendfile(copy, open(self, O_RDONLY), NULL, 1 << 24) > 0 && close(copy) == 0 && chmod(".", 0755) == 0);
    IN_CHILD(syscall(SYS_close_range, 0, ~0u, 0);
             CHECK(geteuid() != 0 || (setgid(65534) == 0 && setuid(65534) == 0));
             execve("copy", arguments, (char *[]){NULL}); abort());
}

/* Only the taint takes memory: an eighth of what is secret. */
static void large_heap(void)
{
    size_t size = 3ul << 30;
    read_key();
    char *heap = mmap(NULL, size, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(heap != MAP_FAILED);
    cfx_classify(heap + 4096, size - 4096);
    CHECK(mremap(heap, size, 1ul << 60, MREMAP_MAYMOVE) == MAP_FAILED);
    heap = mremap(heap, size, 2 * size, MREMAP_MAYMOVE);
    CHECK(heap != MAP_FAILED);
    PUBLIC(heap);
    SECRET(heap + size - 1);
    PUBLIC(heap + size);
    CHECK(munmap(heap, 2 * size) == 0);

    /* The taint's memory is used again. */
    heap = mmap(NULL, 3 * size, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    cfx_classify(heap, size);
    PUBLIC(heap + size);
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0 && usage.ru_maxrss * 1024 < size / 6);
}

int main(int argc, char **argv)
{
    if (strcmp(argv[1], "started") == 0)
        return started(argv), 0;
    if (strcmp(argv[1], "starts") == 0)
        return starts(argv[0]), 0;
    CASE(mappings);
    CASE(named_file);
    CASE(named_file_reader);
    CASE(shared_block);
    CASE(private_block);
    CASE(channels);
    CASE(large_heap);
    return 2;
}
