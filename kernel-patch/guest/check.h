/* What every guest program needs: ending with a message when something is not as it must be. */
#pragma once

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            dprintf(1, "%s:%d: failed: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno); \
            _exit(1); \
        } \
    } while (0)

/* A number that the host put on the kernel's command line. */
static inline long setting(const char *name)
{
    const char *text = getenv(name);
    CHECK(text);
    return atol(text);
}

/* Among threads of one such priority, only sched_yield switches, and it always does. */
static inline void run_in_turn(int priority)
{
    CHECK(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){priority}) == 0);
}
