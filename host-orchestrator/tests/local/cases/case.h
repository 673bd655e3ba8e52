/* A case is one C file that defines `operate`. It is run as `CASE KEY_FILE MESSAGE_FILE`.
 * A first line `// cc: FLAGS` says how to link it.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { KEY_BYTES = 64, MESSAGE_BYTES = 300 };

static uint8_t key[KEY_BYTES], message[MESSAGE_BYTES];

static void operate(void);

#define REQUIRE(condition) ((condition) ? (void)0 : (fputs(#condition " failed\n", stderr), exit(1)))

static void emit(const void *bytes, size_t length)
{
    REQUIRE(fwrite(bytes, 1, length, stdout) == length);
}

static void load(const char *path, uint8_t *bytes, size_t length)
{
    FILE *file = fopen(path, "rb");
    REQUIRE(file && fread(bytes, 1, length, file) == length);
    fclose(file);
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 3);
    load(argv[1], key, sizeof key);
    load(argv[2], message, sizeof message);
    /* Twice with one key, as a server would. */
    operate();
    operate();
    return 0;
}
