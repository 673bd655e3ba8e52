/* A core dump holds the registers of every thread, in each of its notes. */
#include <elf.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/procfs.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "layouts.h"

enum { THREADS = 4 };

static void *spin(void *seed)
{
    struct registers registers = pattern((uintptr_t)seed);
    spin_forever(&registers);
    return NULL;
}

/* The dumping thread's registers are live, and the others' are saved. */
static void crash(void)
{
    struct registers registers = pattern(0);
    CHECK(setrlimit(RLIMIT_CORE, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}) == 0);
    for (uintptr_t seed = 1; seed < THREADS; seed++)
        CHECK(pthread_create(&(pthread_t){0}, NULL, spin, (void *)seed) == 0);
    while (spinning < THREADS - 1)
        sched_yield();
    across_breakpoint(&registers);
    _exit(1);
}

static int seed_of(const struct registers *registers)
{
    int seed = 0;
    while (seed < THREADS && pattern(seed).general[RAX] != registers->general[RAX])
        seed++;
    CHECK(seed < THREADS);
    return seed;
}

/* A thread's notes start with NT_PRSTATUS. */
static void check_notes(char *at, char *end)
{
    struct registers found = {0};
    int seed = 0, with_fxsave = 0, with_xsave = 0;
    while (at < end) {
        Elf64_Nhdr *note = (Elf64_Nhdr *)at;
        char *body = (char *)(note + 1) + ((note->n_namesz + 3) & ~3);
        at = body + ((note->n_descsz + 3) & ~3);
        if (note->n_type == NT_PRSTATUS) {
            transfer_user_regs(READ, &found, (void *)((struct elf_prstatus *)body)->pr_reg);
            seed = seed_of(&found);
        } else if (note->n_type == NT_FPREGSET) {
            struct registers low_halves = pattern(seed);
            transfer_fxsave(READ, &low_halves, body);
            CHECK_SAME(low_halves, pattern(seed));
            with_fxsave |= 1 << seed;
        } else if (note->n_type == NT_X86_XSTATE) {
            transfer_xsave(READ, &found, body);
            CHECK_SAME(found, pattern(seed));
            with_xsave |= 1 << seed;
        }
    }
    CHECK(with_fxsave == (1 << THREADS) - 1 && with_xsave == with_fxsave);
}

int main(void)
{
    int status;
    CHECK(chdir("/tmp") == 0);
    pid_t child = fork();
    if (child == 0)
        crash();
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WCOREDUMP(status));

    int file = open("core", O_RDONLY);
    char *core = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
    CHECK(core != MAP_FAILED);
    Elf64_Phdr *notes = (Elf64_Phdr *)(core + ((Elf64_Ehdr *)core)->e_phoff);
    CHECK(notes->p_type == PT_NOTE);
    check_notes(core + notes->p_offset, core + notes->p_offset + notes->p_filesz);
    return 0;
}
