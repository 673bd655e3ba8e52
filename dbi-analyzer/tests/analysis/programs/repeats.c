/* Stores that do, or do not, bring a block back to an earlier state. */
#include "probe.h"

static _Alignas(16) unsigned char block[16];

#define STORE(label, instruction, at, value) \
    __asm__ volatile(#label ": " instruction " %1, %0" : "+m"(block[at]) : "r"(value) : "cc", "memory")

static uint64_t secret_word(void)
{
    return *(volatile uint64_t *)key;
}

/* Stands for a mask generator, whose output is no secret. */
static uint64_t next_mask(void)
{
    static uint64_t state;
    uint64_t mask = state += 0x9e3779b97f4a7c15;
    mask = (mask ^ mask >> 32) * 0xd6e8feb86659fd93;
    return (mask ^ mask >> 32) * 0xd6e8feb86659fd93;
}

static void two_states(void)
{
    for (uint64_t round = 0; round < 10; round++)
        STORE(alternating, "mov", 0, secret_word() + round % 2);
}

static void first_state(void)
{
    STORE(secret_zero, "mov", 0, secret_word() - secret_word());
    STORE(public_zero, "mov", 0, (uint64_t)0);
}

static void masked_32(void)
{
    for (int round = 0; round < 200000; round++)
        STORE(masked, "mov", 0, (uint32_t)(secret_word() ^ next_mask() >> 32));
}

static void splits(void)
{
    block[0] = key[0];
    STORE(same_32, "mov", 3, (uint8_t)0);
    STORE(same_64, "mov", 4, (uint32_t)0);
    STORE(other_64, "mov", 8, (uint8_t)0);
    block[15] = key[0];
    STORE(before_secret, "mov", 11, (uint16_t)0);
    STORE(whole, "mov", 0, (uint64_t)0);
}

static void atomics(void)
{
    for (volatile int round = 0; round < 3; round++)
        STORE(locked, "lock or", 0, secret_word());
    uint64_t word = secret_word();
    __asm__ volatile("xchg %1, %0" : "+m"(block[0]), "+r"(word) : : "memory");
}

int main(int argc, char **argv)
{
    read_key();
    CASE(two_states);
    CASE(first_state);
    CASE(masked_32);
    CASE(splits);
    CASE(atomics);
    return 2;
}
