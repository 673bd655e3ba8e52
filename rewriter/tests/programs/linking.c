// build: cc -O2
// build: cc -O2 -fcf-protection -Wl,-z,ibtplt,-z,lazy
// build: cc -O2 -fno-plt -Wl,-z,now,-z,pack-relative-relocs
// build: cc -O2 -no-pie -fno-pie -Wl,-z,noseparate-code,-z,max-page-size=0x200000,--hash-style=sysv
// build: cc -O2 -fuse-ld=gold
// build: cc -O2 -fuse-ld=lld -Wl,-z,force-ibt,--no-rosegment,--emit-relocs -fcf-protection -g
// build: cc -O2 -fuse-ld=mold
// build: cc -O2 -static
// build: cc -O2 -static-pie
// What linkers and loaders do for a program: constructors, IFUNCs, relocations, thread-local data and
// program headers.
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <sys/auxv.h>

static void legacy_start(void) { puts(".ctors"); }
static void legacy_end(void) { puts(".dtors"); }
__attribute__((section(".ctors"), used)) static void (*legacy_constructor)(void) = legacy_start;
__attribute__((section(".dtors"), used)) static void (*legacy_destructor)(void) = legacy_end;
__attribute__((constructor)) static void start(void) { puts("constructor"); }
__attribute__((destructor)) static void end(void) { puts("destructor"); }

static int twice(int number) { return 2 * number; }
static int thrice(int number) { return 3 * number; }
static int (*choose(void))(int) { return thrice; }
int chosen(int) __attribute__((ifunc("choose")));
int (*volatile relocated[])(int) = {twice, thrice, twice, chosen};

__thread int initialized = 5, zeroed;
char large[40 << 20];

extern const ElfW(Ehdr) __ehdr_start;

static int report_headers(struct dl_phdr_info *module, size_t size, void *unused)
{
    int holds_main = 0;
    for (const ElfW(Phdr) *segment = module->dlpi_phdr; segment < module->dlpi_phdr + module->dlpi_phnum; segment++)
        holds_main |= segment->p_type == PT_LOAD
            && (ElfW(Addr))twice - module->dlpi_addr - segment->p_vaddr < segment->p_memsz;
    const void *by_header = (const char *)&__ehdr_start + __ehdr_start.e_phoff;
    printf("headers: %d %d %d\n", holds_main, module->dlpi_phdr == by_header,
           (unsigned long)by_header == getauxval(AT_PHDR));
    return 1;
}

int main(void)
{
    for (int index = 0; index < 4; index++)
        printf("%d %d\n", relocated[index](initialized++), chosen(zeroed++));
    large[sizeof large - 1] = 1;
    dl_iterate_phdr(report_headers, NULL);
}
