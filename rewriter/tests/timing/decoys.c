/* Branches whose untaken way would do harm if it really ran. The argument names a case. */
#define _GNU_SOURCE
#include <limits.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#define SUBJECT static __attribute__((noipa, section("subject")))

typedef unsigned long u64;

static volatile u64 first, second, is_done, signals_seen, bad_states;
static sigjmp_buf way_out;

/* The first store has to be undone when the second fails. */
SUBJECT void store_if(int condition, volatile u64 *place)
{
    if (condition) {
        first += 1;
        *place += 1;
    }
}

SUBJECT void write_if(int condition)
{
    if (condition)
        first += write(1, "written\n", 8);
}

SUBJECT void jump_if(int condition)
{
    if (condition) {
        first += 1;
        siglongjmp(way_out, 1);
    }
}

SUBJECT void set_jump_if(int condition)
{
    if (condition) {
        if (sigsetjmp(way_out, 0))
            return;
        first += 1;
    }
    second += 1;
    if (first)
        siglongjmp(way_out, 1);
}

static __attribute__((noipa)) void spin(void)
{
    while (!is_done) {}
}

static __attribute__((noipa)) void count(volatile u64 *words, u64 length)
{
    for (u64 at = 0; at < length; at++)
        words[at] += at;
}

SUBJECT void call_if(int condition, void (*function)(void))
{
    if (condition) {
        function();
        first += 1;
    }
}

SUBJECT void count_if(int condition, volatile u64 *words, u64 length)
{
    if (condition)
        count(words, length);
}

/* The decoy's array would end in the middle of `words`. */
SUBJECT void allocate_if_short(u64 length)
{
    if (length < 256) {
        u64 array[length];
        count(array, 2);
    }
}

static void allocate_down_to(u64 *words, u64 length)
{
    allocate_if_short((u64 *)__builtin_frame_address(0) - (words + length / 2));
    while (length--)
        second += words[length] != 0;
}

SUBJECT void fill_if(int condition, volatile u64 *last)
{
    u64 length = 2;
    if (condition)
        __asm__ volatile("rep stosq" : "+D"(last), "+c"(length) : "a"(7ul) : "memory");
}

static void fill_backward(void)
{
    static u64 words[4];
    __asm__ volatile("std" ::: "memory");
    fill_if(0, words + 2);
    __asm__ volatile("cld" ::: "memory");
    second = words[1];
}

SUBJECT long divide_if(int condition, long dividend, long divisor)
{
    if (condition)
        first = dividend / divisor;
    return first;
}

SUBJECT u64 collatz_steps(u64 number)
{
    u64 steps = 0;
    for (; number != 1; steps++)
        number = number % 2 ? 3 * number + 1 : number / 2;
    return steps;
}

#define DIVISION(name, instruction, part) \
    SUBJECT u64 name(u64 high, u64 low, u64 divisor) \
    { \
        __asm__(instruction " %" part "2" : "+d"(high), "+a"(low) : "c"(divisor) : "cc"); \
        return high * 31 + low; \
    }
DIVISION(div8, "div", "b") DIVISION(div16, "div", "w") DIVISION(div32, "div", "k") DIVISION(div64, "div", "q")
DIVISION(idiv8, "idiv", "b") DIVISION(idiv16, "idiv", "w") DIVISION(idiv32, "idiv", "k") DIVISION(idiv64, "idiv", "q")
DIVISION(div_high_byte, "div", "h")

static void escape(int signal)
{
    siglongjmp(way_out, signal);
}

static u64 edge_or_random(void)
{
    u64 bits = (u64)random() << 42 ^ (u64)random() << 21 ^ random();
    u64 edge = (1ul << ((8 << random() % 4) - 1)) + random() % 3 - 1;
    u64 choices[] = {bits, bits >> random() % 64, edge, -edge, 0, 1, -1};
    return choices[random() % 7];
}

/* Those that overflow must trap. */
static void divisions(void)
{
    u64 (*const forms[])(u64, u64, u64) = {div8, div16, div32, div64, idiv8, idiv16, idiv32, idiv64, div_high_byte};
    for (volatile int round = 0; round < 30000; round++) {
        if (sigsetjmp(way_out, 1))
            second += round;
        else
            first = first * 3 + forms[round % 9](edge_or_random(), edge_or_random(), edge_or_random());
    }
}

static void look(int signal)
{
    (void)signal;
    signals_seen++;
    bad_states += first != 0;
}

static void signals(void)
{
    signal(SIGALRM, look);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL);
    while (signals_seen < 300)
        store_if(0, &second);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

static void *watch(void *nothing)
{
    while (!is_done)
        bad_states += first != 0;
    return nothing;
}

static void beside_thread(int is_on_stack)
{
    pthread_t watcher;
    u64 own[4] = {0};
    pthread_create(&watcher, NULL, watch, NULL);
    for (int round = 0; round < 200000; round++)
        is_on_stack ? count_if(round % 3, own, 4) : store_if(0, &second);
    is_done = 1;
    pthread_join(watcher, NULL);
    second += own[3];
}

static void count_both_ways(u64 length)
{
    u64 *words = calloc(length, sizeof *words);
    for (int round = 0; round < 5; round++)
        count_if(round % 2, words, length);
    second = words[1] + words[length - 1];
}

static void try_place(void *place)
{
    store_if(0, place);
    store_if(1, &second);
}

#define CASE(name) else if (!strcmp(argv[argc - 1], #name))

int main(int argc, char **argv)
{
    static const u64 constant = 5;
    signal(SIGFPE, escape);
    if (!strcmp(argv[argc - 1], "real_fault"))
        signal(SIGSEGV, escape);
    int signal = sigsetjmp(way_out, 1);
    if (signal)
        printf("left by %d\n", signal);
    CASE(guarded_division) second = divide_if(0, 7, 0) + divide_if(0, LONG_MIN, -1) + divide_if(1, -7, 2);
    CASE(divisions) divisions();
    CASE(short_loop) second = collatz_steps(1) + 10 * collatz_steps(3) + 100 * collatz_steps(6);
    CASE(signals) signals();
    CASE(stack_of_a_thread) beside_thread(1);
    CASE(tail_call) count_both_ways(100);
    CASE(jump_back) set_jump_if(1);
    CASE(huge_array) allocate_down_to(calloc(1 << 16, sizeof(u64)), 1 << 16);
    CASE(backward) fill_backward();
    CASE(null_pointer) try_place(NULL);
    CASE(read_only) try_place((void *)&constant);
    CASE(end_of_file) try_place(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE, memfd_create("empty", 0), 0));
    CASE(system_call) write_if(0), write_if(1), write_if(0);
    CASE(endless) call_if(0, spin);
    CASE(long_loop) second = collatz_steps(27) + 1000 * collatz_steps(63728127);
    CASE(full_log) count_both_ways(1 << 20);
    CASE(jump_out) jump_if(0), jump_if(1);
    CASE(other_thread) beside_thread(0);
    CASE(real_fault) store_if(1, NULL);
    CASE(real_overflow) divide_if(1, LONG_MIN, -1);
    else
        return 2;
    printf("%lu %lu %lu\n", first, second, bad_states);
}
