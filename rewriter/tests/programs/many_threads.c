// build: every kind -pthread
// Threads that come and go, fork and change user, and are cancelled at any instruction.
#include "show.h"
#include <mqueue.h>
#include <pthread.h>
#include <semaphore.h>

static sem_t started;

static void *return_at_once(void *argument) { return argument; }

static long churn(int rounds)
{
    long sum = 0;
    while (rounds--) {
        pthread_t threads[8];
        void *result;
        for (long index = 0; index < 8; index++)
            MUST(-!!pthread_create(&threads[index], NULL, return_at_once, (void *)index));
        for (int index = 0; index < 8; index++)
            pthread_join(threads[index], &result), sum += (long)result;
    }
    return sum;
}

static long mappings(void)
{
    long lines = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    for (int next; (next = getc(maps)) != EOF;)
        lines += next == '\n';
    return fclose(maps), lines;
}

static long resident_pages(void)
{
    long pages;
    FILE *status = fopen("/proc/self/statm", "r");
    MUST(fscanf(status, "%*d %ld", &pages));
    return fclose(status), pages;
}

/* musl 1.2.3 cancels asynchronously with the stack aligned as the signal found it. */
__attribute__((force_align_arg_pointer)) static void say(void *text) { SAY("%s\n", (char *)text); }

static void *compute(void *argument)
{
    pthread_cleanup_push(say, "cancelled while computing");
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    sem_post(&started);
    for (volatile unsigned char bytes[64] = {0};;)
        bytes[bytes[0] % 64] += 3;
    pthread_cleanup_pop(0);
}

static void *block(void *ends)
{
    char byte;
    pthread_cleanup_push(say, "cancelled while reading");
    sem_post(&started);
    SHOW(read(*(int *)ends, &byte, 1));
    pthread_cleanup_pop(0);
    return NULL;
}

static void *report_user(void *ends)
{
    char byte;
    return (void *)(read(*(int *)ends, &byte, 1) + syscall(SYS_getuid));
}

static void in_child(void) { SHOW(churn(2)); }

static void change_user(void)
{
    int ends[2];
    pthread_t other;
    void *user;
    MUST(pipe(ends));
    pthread_create(&other, NULL, report_user, ends);
    SHOW(setuid(65534));
    MUST(write(ends[1], "x", 1));
    pthread_join(other, &user);
    SHOW(user);
}

static void notify(union sigval value) { sem_post(value.sival_ptr); }

static void notified_on_a_thread(void)
{
    char name[32];
    sprintf(name, "/cfx-test-%d", getpid());
    mqd_t queue = MUST(mq_open(name, O_RDWR | O_CREAT, 0600, &(struct mq_attr){.mq_maxmsg = 1, .mq_msgsize = 1}));
    mq_unlink(name);
    SHOW(mq_notify(queue, &(struct sigevent){{.sival_ptr = &started}, .sigev_notify = SIGEV_THREAD, .sigev_notify_function = notify}));
    SHOW(mq_send(queue, "x", 1, 0) + sem_wait(&started));
}

int main(void)
{
    sem_init(&started, 0, 0);
    APART(change_user);
    APART(notified_on_a_thread);
    churn(20);
    long earlier_mappings = mappings(), earlier_pages = resident_pages();
    SHOW(churn(250));
    /* One mapping or one page for each of 2,000 threads would show. */
    SHOW(mappings() < earlier_mappings + 200);
    SHOW(resident_pages() < earlier_pages + 1000);

    int ends[2];
    MUST(pipe(ends));
    for (int round = 0; round < 10; round++) {
        pthread_t victim;
        void *result;
        pthread_create(&victim, NULL, round % 5 ? compute : block, ends);
        sem_wait(&started);
        usleep(1000);
        if (round < 2)
            APART(in_child);
        pthread_cancel(victim);
        pthread_join(victim, &result);
        SHOW(result == PTHREAD_CANCELED);
    }
}
