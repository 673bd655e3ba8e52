/*
 * Prints the kernel's exact accounts of memory, in bytes. Free memory is no such account: it
 * varies from boot to boot by more than the series adds.
 */
#include "check.h"

static void report(const char *name, const char *path, const char *pattern, long unit)
{
    char line[256];
    long count;
    FILE *file = fopen(path, "r");
    CHECK(file);
    do
        CHECK(fgets(line, sizeof line, file));
    while (sscanf(line, pattern, &count) != 1);
    printf("%s: %ld\n", name, count * unit);
}

int main(void)
{
    report("usable", "/proc/meminfo", "MemTotal: %ld", 1024);
    report("percpu", "/proc/meminfo", "Percpu: %ld", 1024);
    report("task", "/proc/slabinfo", "task_struct %*d %*d %ld", 1);
    return 0;
}
