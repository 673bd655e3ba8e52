// build: cc -O2
// A new mapping inherits nothing from the masks of what was at its address: no values, rights or advice.
#include "show.h"

enum { SIZE = 4 * PAGE, FIXED = MAP_PRIVATE | MAP_FIXED };

static char *place;
static int source;

static void fill(char *bytes) { MUST(pread(source, bytes, SIZE, 0)); }

static unsigned long digest(void)
{
    unsigned long hash = 0;
    for (int at = 0; at < SIZE; at++)
        hash = hash * 31 + ((volatile char *)place)[at];
    return hash;
}

static void map_read_only(void) { MUST(mmap(place, SIZE, PROT_READ, FIXED, source, 0)); }
static void map_writable(void) { MUST(mmap(place, SIZE, READ_WRITE, FIXED | MAP_ANONYMOUS, -1, 0)); }

static void masked(void) { map_writable(), fill(place); }
static void made_writable(void) { map_read_only(), MUST(mprotect(place, SIZE, READ_WRITE)), fill(place); }
static void made_read_only(void) { masked(), MUST(mprotect(place, SIZE, PROT_READ)); }
static void shared(void) { MUST(mmap(place, SIZE, PROT_READ, MAP_SHARED | MAP_FIXED | MAP_ANONYMOUS, -1, 0)); }
static void not_forked(void) { map_read_only(), MUST(madvise(place, SIZE, MADV_DONTFORK)); }
static void partly_unmapped(void) { masked(), MUST(munmap(place + PAGE, PAGE)); }

static void moved_away(void)
{
    map_read_only();
    MUST(mremap(place, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, place + 2 * SIZE));
}

static void moved_here(void)
{
    char *other = anonymous(SIZE, READ_WRITE, MAP_PRIVATE);
    fill(other);
    MUST(mremap(other, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, place));
}

static void wiped_on_fork(void)
{
    MUST(mmap(place, SIZE, PROT_READ, FIXED | MAP_ANONYMOUS, -1, 0));
    MUST(madvise(place, SIZE, MADV_WIPEONFORK));
}

static void in_a_child(void)
{
    SAY("%lx ", digest());
    MUST(mprotect(place, SIZE, READ_WRITE));
    fill(place);
}

/* Whether the mapping that holds `address` is barred from huge pages. */
static int has_small_pages(unsigned long address)
{
    FILE *maps = fopen("/proc/self/smaps", "r");
    char line[500];
    int is_within = 0, found = 0;
    for (unsigned long start, end; fgets(line, sizeof line, maps);)
        if (sscanf(line, "%lx-%lx", &start, &end) == 2)
            is_within = start <= address && address < end;
        else if (is_within && !strncmp(line, "VmFlags", 7))
            found = strstr(line, " nh") != NULL;
    fclose(maps);
    return found;
}

int main(int count, char **arguments)
{
    void (*histories[])(void) = {masked, made_writable, made_read_only, shared, not_forked,
                                 partly_unmapped, moved_away, moved_here, wiped_on_fork};
    source = MUST(open("/usr/include/stdio.h", O_RDONLY));
    for (int index = 0; index < 2 * sizeof histories / sizeof *histories; index++) {
        place = anonymous(4 * SIZE, PROT_NONE, MAP_PRIVATE);
        histories[index / 2]();
        index % 2 ? map_read_only() : map_writable();
        SAY("%d: %lx ", index, digest());
        if (index % 2 == 0)
            fill(place);
        APART(in_a_child);
        SAY("%lx\n", digest());
    }

    /* A stack's masks would take a huge page where the stack takes a few small ones. */
    unsigned long to_masks = (unsigned long)&count >> 40 ? 0 : 0x040005555000;
    int can_tell = madvise(place, SIZE, MADV_NOHUGEPAGE) == 0;
    SHOW(has_small_pages((unsigned long)place + to_masks) == can_tell);
    map_writable();
    SHOW(has_small_pages((unsigned long)place + to_masks));
    unsigned long stack = (unsigned long)anonymous(SIZE, READ_WRITE, MAP_PRIVATE | MAP_STACK);
    SHOW(!to_masks || has_small_pages(stack + to_masks) == can_tell);
    SHOW(!to_masks || has_small_pages((unsigned long)&count + to_masks) == can_tell);
}
