// build: cc -O2
// build: cc -O2 -DSEGMENT
// build: cc -O2 -DREAD_ONLY_AT_FIRST
// Two processes without threads each count in a byte of one granule of a shared file or segment.
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile unsigned char *share(void)
{
#ifdef SEGMENT
    int segment = shmget(IPC_PRIVATE, 4096, 0600);
    void *memory = shmat(segment, NULL, 0);
    shmctl(segment, IPC_RMID, NULL);
    return memory;
#elif defined READ_ONLY_AT_FIRST
    int file = memfd_create("bytes", 0);
    void *memory = mmap(NULL, 4096, PROT_READ, MAP_SHARED, file, 0);
    return ftruncate(file, 4096) || mprotect(memory, 4096, PROT_READ | PROT_WRITE) ? NULL : memory;
#else
    int file = memfd_create("bytes", 0);
    return ftruncate(file, 4096) ? NULL : mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
#endif
}

int main(void)
{
    volatile unsigned char *bytes = share();
    int is_child = fork() == 0, status;
    long lost = 0;
    for (long count = 1; count <= 500000; count++) {
        bytes[is_child] = count;
        lost += bytes[is_child] != (unsigned char)count;
    }
    if (is_child)
        return lost != 0;
    wait(&status);
    printf("lost %ld, child %d, ended at %d and %d\n", lost, status, bytes[0], bytes[1]);
}
