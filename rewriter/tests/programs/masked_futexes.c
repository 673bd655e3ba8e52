// build: cc -O2 -pthread
// Words that the kernel changes, each in one granule with a secret that is stored all the while.
#include "../../../include/cfx.h"
#include "show.h"
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>

static _Alignas(8) struct { atomic_uint word; volatile unsigned secret; } id, lock, inheriting, operand;
static unsigned key = 0x5ec2e7;
static long entries;

static long futex(atomic_uint *word, int operation, unsigned value)
{
    return syscall(SYS_futex, word, operation, value, NULL, NULL, 0);
}

static void stir(void)
{
    id.secret = lock.secret = inheriting.secret = operand.secret = key;
}

static void *die_with_lock(void *unused)
{
    static struct robust_list_head head;
    static struct robust_list entry = {&head.list};
    head = (struct robust_list_head){{&entry}, (char *)&lock.word - (char *)&entry};
    lock.word = gettid();
    syscall(SYS_set_robust_list, &head, sizeof head), syscall(SYS_set_tid_address, &id.word);
    stir();
    syscall(SYS_exit, 0);
    return unused;
}

static void *enter_often(void *unused)
{
    for (int round = 0; round < 300; round++) {
        MUST(futex(&inheriting.word, FUTEX_LOCK_PI_PRIVATE, 0));
        long seen = entries;
        stir(), sched_yield();
        entries = seen + 1;
        MUST(futex(&inheriting.word, FUTEX_UNLOCK_PI_PRIVATE, 0));
    }
    return unused;
}

int main(void)
{
    pthread_t thread;
    cfx_classify(&key, sizeof key);
    id.word = 1;
    pthread_create(&thread, NULL, die_with_lock, NULL);
    while (id.word)
        stir(), futex(&id.word, FUTEX_WAIT, 1);
    SHOW(lock.word == FUTEX_OWNER_DIED);

    pthread_create(&thread, NULL, enter_often, NULL);
    enter_often(NULL), pthread_join(thread, NULL);
    SHOW(entries), SHOW(inheriting.word);
    SHOW(futex(&inheriting.word, FUTEX_UNLOCK_PI_PRIVATE, 0));

    operand.word = 40;
    SHOW(syscall(SYS_futex, &id.word, FUTEX_WAKE_OP, 1, 1, &operand.word, FUTEX_OP(FUTEX_OP_ADD, 2, FUTEX_OP_CMP_EQ, 0)));
    SHOW(operand.word), SHOW(futex(&operand.word, FUTEX_WAIT, 41));
    SHOW(id.secret == key && lock.secret == key && inheriting.secret == key && operand.secret == key);
}
