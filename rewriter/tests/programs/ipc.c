// build: every kind
// System V and POSIX shared memory, semaphores and messages.
#include "show.h"
#include <mqueue.h>
#include <semaphore.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>

static int segment;
static sem_t *posted;

static void write_segment(void)
{
    strcpy((char *)MUST(shmat(segment, NULL, 0)) + PAGE, "from a second attachment");
    sem_post(posted);
}

static void segments(void)
{
    struct shmid_ds status;
    segment = MUST(shmget(IPC_PRIVATE, 3 * PAGE, 0600));
    char *first = (char *)MUST(shmat(segment, NULL, 0)), *view = (char *)MUST(shmat(segment, NULL, SHM_RDONLY));
    SHOW(shmctl(segment, IPC_RMID, NULL));
    posted = (sem_t *)first;
    sem_init(posted, 1, 0);
    APART(write_segment);
    SHOW(sem_wait(posted));
    SHOW(shmctl(segment, IPC_STAT, &status));
    SAY("%s, %zu bytes, attached %d times\n", view + PAGE, status.shm_segsz, (int)status.shm_nattch);
    SHOW(shmdt(first + PAGE));
    SHOW(shmdt(first));
    SHOW(shmat(segment, first + 5, SHM_RND) == first);
    SHOW(shmdt(first));
    SHOW(mmap(first, PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == first);
    SAY("%s\n", strcat(first, "private again"));
}

static void mapped_twice(int file)
{
    MUST(ftruncate(file, 2 * PAGE));
    char *one = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, file, 0), *other = mmap(NULL, 2 * PAGE, PROT_READ, MAP_SHARED, file, 0);
    one = mremap(one, PAGE, 2 * PAGE, MREMAP_MAYMOVE);
    snprintf(one + PAGE - 3, 100, "across %d pages", 2);
    SHOW(msync(one, 2 * PAGE, MS_SYNC));
    SAY("%s\n", other + PAGE - 3);
}

static void semaphores(void)
{
    int set = MUST(semget(IPC_PRIVATE, 3, 0600));
    unsigned short values[4] = {1, 2, 3, 77};
    struct semid_ds status;
    SHOW(semctl(set, 0, SETALL, values));
    SHOW(semop(set, (struct sembuf[]){{0, -1, 0}, {2, 5, 0}}, 2));
    SHOW(semtimedop(set, &(struct sembuf){0, -1, 0}, 1, &(struct timespec){0, 1000}));
    SHOW(semctl(set, 1, SETVAL, 9));
    SHOW(semctl(set, 0, GETALL, values));
    SHOW(semctl(set, 0, IPC_STAT, &status));
    SAY("%d %d %d %d of %d\n", values[0], values[1], values[2], values[3], (int)status.sem_nsems);
    SHOW(semctl(set, 0, IPC_RMID));
}

static void messages(void)
{
    struct { long kind; char text[12]; } sent = {7, "a message"}, received = {0, "..........."};
    struct msqid_ds status;
    int queue = MUST(msgget(IPC_PRIVATE, 0600));
    SHOW(msgsnd(queue, &sent, 9, 0));
    SHOW(msgctl(queue, IPC_STAT, &status) + status.msg_qnum);
    SHOW(msgrcv(queue, &received, 3, 0, 0));
    SHOW(msgrcv(queue, &received, 11, 0, 0));
    SAY("%ld %s\n", received.kind, received.text);
    SHOW(msgctl(queue, IPC_RMID, NULL));
}

static void queued(const char *name)
{
    struct mq_attr attributes = {.mq_maxmsg = 2, .mq_msgsize = 16};
    char text[16] = "";
    unsigned priority;
    mqd_t queue = MUST(mq_open(name, O_RDWR | O_CREAT, 0600, &attributes));
    SHOW(mq_unlink(name));
    SHOW(mq_notify(queue, &(struct sigevent){.sigev_notify = SIGEV_NONE}));
    SHOW(mq_send(queue, "queued", 6, 4));
    SHOW(mq_getattr(queue, &attributes) + attributes.mq_curmsgs);
    SHOW(mq_receive(queue, text, sizeof text, &priority));
    SAY("%s %u\n", text, priority);
}

int main(void)
{
    char name[32];
    sprintf(name, "/cfx-test-%d", getpid());
    segments();
    mapped_twice(MUST(memfd_create("shared", 0)));
    mapped_twice(MUST(shm_open(name, O_RDWR | O_CREAT, 0600)));
    SHOW(shm_unlink(name));
    semaphores();
    messages();
    queued(name);
}
