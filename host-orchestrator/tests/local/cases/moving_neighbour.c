/* A public byte shares a granule with a secret only if the key file's name has a 2 in it. */
#include "case.h"

extern char *program_invocation_name;

static void operate(void)
{
    static _Alignas(16) volatile uint8_t block[16];
    const char *key_name = program_invocation_name + strlen(program_invocation_name) + 1;
    volatile uint8_t *public = block + (strchr(key_name, '2') ? 1 : 9);
    for (int round = 0; round < 50; round++)
        block[0] = key[0];
    /* The comparison leaves no flag live across the store. */
    for (int round = 0; round < 50; round++)
        __asm__ volatile("movb $7, %0; cmp %%eax, %%eax" : "=m"(*public) : : "cc");
    emit(key, 1);
}
