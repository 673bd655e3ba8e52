/* hang PID_FILE: waits for ever, as does its child, whose id it writes down. */
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    pid_t child = fork();
    if (argc == 2 && child > 0) {
        FILE *file = fopen(argv[1], "w");
        fprintf(file, "%d\n", (int)child);
        fclose(file);
    }
    pause();
}
