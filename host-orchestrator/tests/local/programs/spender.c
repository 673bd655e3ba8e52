/* `spender KEY_FILE MODE` prints the key's first byte. The modes are what `cfxctl bench` has to notice. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { HOARD_BYTES = 64 << 20, PAGE_BYTES = 4096 };

int main(int argc, char **argv)
{
    FILE *key = fopen(argv[1], "r"), *log = fopen("log/runs", "a+");
    if (argc != 3 || !key || !log)
        return 3;
    char maps[1 << 16] = "";
    fread(maps, 1, sizeof maps - 1, fopen("/proc/self/maps", "r"));
    int is_hardened = strstr(maps, "/out/") != NULL;
    fputc(is_hardened ? 'H' : 'O', log);
    int is_third_run = ftell(log) == 3;

    printf("%d\n", fgetc(key));
    if (!strcmp(argv[2], "differ-once") && is_hardened && is_third_run)
        puts("wrong");
    if (!strcmp(argv[2], "fail") && is_hardened)
        return 5;
    if (!strcmp(argv[2], "hoard-in-child") && !fork()) {
        volatile char *hoard = malloc(HOARD_BYTES);
        for (int at = 0; at < HOARD_BYTES; at += PAGE_BYTES)
            hoard[at] = 1;
        _exit(0);
    }
    wait(NULL);
    return 0;
}
