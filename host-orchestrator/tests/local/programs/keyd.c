// A careless little server, and its client.
//
//   keyd serve|daemon KEY SOCKET   leaves its socket behind, and will not bind over one
//   keyd ask SOCKET REQUEST        one letter: see answer()
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static uint64_t key[8];
static volatile uint64_t slot;

// Two functions with a store each, so that one can stay out of the profile.
__attribute__((noinline)) static uint64_t first_path(void)
{
    for (int i = 0; i < 500; i++)
        slot = key[i & 1];
    return slot;
}

__attribute__((noinline)) static uint64_t second_path(void)
{
    for (int i = 0; i < 500; i++)
        slot = key[i & 3] * 3;
    return slot;
}

static uint64_t answer(char request)
{
    char self[4096] = "";
    switch (request) {
    case '1': return first_path();
    case '2': return second_path();
    case 'h': // Differs in the hardened program, which has more mapped.
        for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(self, sizeof self, maps);)
            if (strstr(self, "/out/"))
                return 1;
        return 0;
    case 'q': exit(0);
    default: abort();
    }
}

static int serve(int listener)
{
    for (;;) {
        int client = accept(listener, NULL, NULL);
        char request;
        if (read(client, &request, 1) == 1) {
            uint64_t value = answer(request);
            if (write(client, &value, sizeof value) < 0)
                return 1;
        }
        close(client);
        fprintf(stderr, "process %d served a client\n", getpid());
    }
}

static void note_signal(int number)
{
    _exit(close(open(number == SIGUSR1 ? "got-usr1" : "got-term", O_CREAT | O_WRONLY, 0600)));
}

int main(int count, char **arguments)
{
    if (count != 4)
        return 2;
    int is_client = !strcmp(arguments[1], "ask"), end = socket(AF_UNIX, SOCK_STREAM, 0);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", arguments[is_client ? 2 : 3]);
    if (is_client) {
        uint64_t value;
        if (connect(end, (void *)&address, sizeof address) || write(end, arguments[3], 1) != 1 ||
            read(end, &value, sizeof value) != sizeof value)
            return fputs("no answer\n", stderr), 7;
        return printf("%lx\n", value) < 0;
    }
    if (read(open(arguments[2], O_RDONLY), key, sizeof key) != sizeof key)
        return fputs("no key\n", stderr), 3;
    signal(SIGUSR1, note_signal);
    signal(SIGTERM, note_signal);
    if (bind(end, (void *)&address, sizeof address) || listen(end, 4))
        return perror("bind"), 4;
    if (!strcmp(arguments[1], "daemon") && daemon(1, 0))
        return 5;
    return serve(end);
}
