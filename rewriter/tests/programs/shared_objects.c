// build: cc -O2
// A server keeps secrets in POSIX shared memory under a name that it draws, and in a segment. Its processes attach both anew.
#include "../../../include/cfx.h"
#include "show.h"
#include <stdatomic.h>
#include <sys/random.h>
#include <sys/shm.h>

#ifndef ROUNDS
#define ROUNDS 200000
#endif

struct object {
    unsigned char key[16];
    atomic_uchar uses;
};
static char name[40];
static unsigned char key[16] = "\x81\xc7 a shared key";

static struct object *attach(int flags, off_t size)
{
    int file = MUST(shm_open(name, O_RDWR | flags, 0600));
    if (size != 0)
        MUST(ftruncate(file, size));
    struct object *object = (void *)MUST(mmap(NULL, 2 * PAGE, READ_WRITE, MAP_SHARED, file, 0));
    close(file);
    return object;
}

static void use(struct object *object)
{
    for (int round = 0; round < ROUNDS; round++)
        object->uses += key[round % 16];
}

static void in_a_segment(void)
{
    int segment = MUST(shmget(IPC_PRIVATE, sizeof(struct object), IPC_CREAT | IPC_EXCL | 0600));
    if (MUST(fork()) == 0)
        use(memcpy((void *)MUST(shmat(segment, NULL, 0)), key, sizeof key)), _exit(0);
    struct object *object = (void *)MUST(shmat(segment, NULL, 0));
    use(object), wait(NULL);
    SHOW(shmctl(segment, IPC_RMID, NULL));
    SAY("%s, %d uses\n", object->key + 3, object->uses);
    SHOW(shmdt(object));
}

int main(void)
{
    unsigned number;
    anonymous(PAGE, READ_WRITE, MAP_SHARED);
    MUST(getrandom(&number, sizeof number, 0));
    cfx_classify(key, sizeof key);
    snprintf(name, sizeof name, "/cfx-test.%u", number);
    struct object *object = attach(O_CREAT | O_EXCL, PAGE);
    memcpy(object->key, key, sizeof key);
    if (MUST(fork()) == 0) {
        munmap(object, 2 * PAGE);
        object = attach(0, 2 * PAGE);
        memcpy((char *)object + PAGE, object->key, sizeof key);
        use(object), _exit(0);
    }
    use(object), wait(NULL);
    SAY("%s, %s, %d uses\n", object->key + 3, (char *)object + PAGE + 3, object->uses);
    attach(0, PAGE), attach(0, 2 * PAGE);
    SAY("after shrinking and growing: %d\n", ((char *)object)[PAGE + 3]);
    SHOW(shm_unlink(name));
    in_a_segment();

#ifndef ONLY_MASKED
    /* One that loses its name before it is mapped is an ordinary file. */
    int file = MUST(shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600));
    char read_back[sizeof key];
    SHOW(write(file, "first", 5)), SHOW(shm_unlink(name)), SHOW(ftruncate(file, PAGE));
    memcpy((char *)MUST(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, file, 0)) + 5, key + 2, 14);
    SHOW(pread(file, read_back, sizeof read_back, 0));
    SAY("%.16s\n", read_back);
#endif
}
