// build: cc -O2
// build: musl-gcc -O2 -static
// A limit that the program sets on itself leaves it the room that it asked for, and passes to its children.
#include "show.h"

enum { MIB = 1 << 20 };

static void show_limit(int resource)
{
    struct rlimit limit;
    getrlimit(resource, &limit);
    SAY("limit %llx of %llx\n", (long long)limit.rlim_cur, (long long)limit.rlim_max);
}

static void use_memory(void)
{
    show_limit(RLIMIT_AS), show_limit(RLIMIT_DATA);
    SHOW(anonymous(1400 * MIB, READ_WRITE, MAP_PRIVATE));
    char *block = anonymous(700 * MIB, READ_WRITE, MAP_PRIVATE);
    SHOW(block[699 * MIB] = 1);
    SHOW(anonymous(700 * MIB, READ_WRITE, MAP_PRIVATE));
    SHOW(mremap(block, 700 * MIB, 1400 * MIB, MREMAP_MAYMOVE));
    SHOW(block[699 * MIB]);
    SHOW(munmap(block, 700 * MIB));
    block = anonymous(1400 * MIB, PROT_NONE, MAP_PRIVATE);
    if (block != MAP_FAILED) {
        SHOW(mprotect(block, 1400 * MIB, READ_WRITE));
        SHOW(mprotect(block, 700 * MIB, READ_WRITE));
        SHOW(block[5] = 5);
        munmap(block, 1400 * MIB);
    }
}

static void limited(int resource)
{
    SHOW(setrlimit(resource, &(struct rlimit){2, 1}));
    SHOW(setrlimit(resource, &(struct rlimit){1000 * MIB, 2000 * MIB}));
    use_memory();
    SHOW(system("ulimit -v; ulimit -d; ulimit -Hv; ulimit -Hd"));
    SHOW(execl("/nonexistent", "none", NULL));
    execl("/proc/self/exe", "program", "again", NULL);
}

static void address_space(void) { limited(RLIMIT_AS); }
static void data(void) { limited(RLIMIT_DATA); }

int main(int count, char **arguments)
{
    if (count > 1)
        return use_memory(), 0;
    APART(address_space);
    APART(data);
}
