// cc: -pthread
/* bypaths KEY_FILE ACTION [SETTING]: prints a digest of the key. Each action but `direct` is a path of its
 * own that stores the key again and again, and the setting makes it hard to record that. With any
 * setting, it does so for millions of instructions.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define APART __attribute__((noipa)) static

static uint64_t key[8];
static volatile uint64_t digest, scratch;
static int rounds = 100;

APART void direct(void)
{
    for (int round = 0; round < rounds; round++)
        digest = key[0] * (round % 2 + 2);
}

APART void loads_and_stores(void)
{
    for (int round = 0; round < rounds; round++)
        scratch = key[round % 2] * 3;
}

APART void only_stores(uint64_t word)
{
    scratch = word;
}

APART void passes_on(uint64_t word)
{
    only_stores(word + 1);
    only_stores(word + 2);
}

APART uint64_t only_loads(int index)
{
    return key[index];
}

APART void through_callees(void)
{
    for (int round = 0; round < rounds; round++)
        passes_on(key[round % 2]);
}

APART void through_a_result(void)
{
    for (int round = 0; round < rounds; round++)
        scratch = only_loads(round % 2);
}

static void *act(void *action)
{
    if (!strcmp(action, "stores"))
        loads_and_stores();
    if (!strcmp(action, "callees"))
        through_callees();
    if (!strcmp(action, "result"))
        through_a_result();
    return NULL;
}

int main(int argc, char **argv)
{
    const char *setting = argc > 3 ? argv[3] : "";
    if (read(open(argv[1], O_RDONLY), key, sizeof key) != sizeof key)
        return 3;
    direct();
    if (*setting)
        rounds = 1000000;

    if (!strcmp(setting, "emptied") && truncate("out/drift.log", 0))
        return 4;
    if (!strcmp(setting, "daemon") && fork() == 0) {
        closefrom(0);
        if (chdir("/") || (getuid() == 0 && (chroot("/proc") || setuid(65534))))
            return 4;
        act(argv[2]);
        return 0;
    }
    pthread_t thread;
    if (!strcmp(setting, "thread"))
        pthread_create(&thread, NULL, act, argv[2]), pthread_join(thread, NULL);
    else if (wait(NULL) < 0)
        act(argv[2]);

    uint64_t result = digest;
    return write(1, &result, sizeof result) != sizeof result;
}
