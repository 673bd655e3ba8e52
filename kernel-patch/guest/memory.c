/* Prints how much memory the kernel has left, in KiB, with the pages on its per-processor lists. */
#include "check.h"

int main(void)
{
    long pages = 0, count;
    char line[256];
    FILE *zones = fopen("/proc/zoneinfo", "r");
    CHECK(zones);
    while (fgets(line, sizeof line, zones))
        if (sscanf(line, " pages free %ld", &count) == 1 || sscanf(line, " count: %ld", &count) == 1)
            pages += count;
    printf("free: %ld\n", 4 * pages);
    return 0;
}
