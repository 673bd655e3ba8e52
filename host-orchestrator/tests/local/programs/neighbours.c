// cc: -pthread
/* neighbours KEY_FILE ROUNDS: one memcpy copies the key about, and public records of odd lengths, which two
 * threads write side by side without a lock. Prints how many records came out wrong.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST = 301 };

static const size_t lengths[] = {1, 3, 7, 13, 21, 37, 71, 133, LONGEST};
static void *(*volatile copy)(void *, const void *, size_t) = memcpy;
static char key[LONGEST], key_copies[2][2 * LONGEST];
static _Alignas(64) char records[2 * LONGEST];
static long rounds;

static void *work(void *is_second)
{
    char record[LONGEST];
    long wrong = 0;
    for (long round = 0; round < rounds; round++) {
        size_t length = lengths[round % 9];
        copy(key_copies[!!is_second] + round % 5, key, length);

        char *place = records + LONGEST - (is_second ? 0 : length);
        memset(record, round, sizeof record);
        copy(place, record, length);
        wrong += memcmp(place, record, length) != 0;
    }
    return (void *)wrong;
}

int main(int argc, char **argv)
{
    if (argc != 3 || read(open(argv[1], O_RDONLY), key, sizeof key) <= 0)
        return 3;
    /* The buffer has held input before, and so is masked. */
    if (read(open("/dev/zero", O_RDONLY), records, sizeof records) != sizeof records)
        return 3;
    rounds = atol(argv[2]);
    pthread_t second;
    void *wrong;
    pthread_create(&second, NULL, work, (void *)1);
    long total = (long)work(NULL);
    pthread_join(second, &wrong);
    printf("%ld wrong\n", total + (long)wrong);
}
