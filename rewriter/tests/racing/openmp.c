// An OpenMP loop in which one chunk's last byte and the next one's first share a granule.
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **arguments)
{
    unsigned char key[64];
    if (count != 5 || fread(key, 1, 64, fopen(arguments[1], "rb")) != 64)
        return 2;
    long length = atol(arguments[2]), chunk = atol(arguments[3]), wrong = 0;
    unsigned char *out = calloc(length, 1);
    for (int round = 0; round < atoi(arguments[4]); round++) {
#pragma omp parallel for schedule(dynamic, chunk)
        for (long i = 0; i < length; i++)
            out[i] = key[i & 63] ^ (i * round);
        for (long i = 0; i < length; i++)
            wrong += out[i] != (unsigned char)(key[i & 63] ^ (i * round));
    }
    printf("wrong bytes: %ld\n", wrong);
}
