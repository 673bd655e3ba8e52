// build: cc -O2
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

int main(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}, peer;
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    bind(listener, (void *)&address, length);
    getsockname(listener, (void *)&address, &length);
    listen(listener, 1);
    connect(client, (void *)&address, length);
    int server = accept(listener, (void *)&peer, &length), waiting;
    printf("from %s, %zd", inet_ntoa(peer.sin_addr), writev(client, (struct iovec[]){{"scat", 4}, {"", 0}, {"tered", 5}}, 3));

    int events = epoll_create1(0);
    struct epoll_event ready[4];
    epoll_ctl(events, EPOLL_CTL_ADD, server, &(struct epoll_event){.events = EPOLLIN, .data.u64 = 0x1122334455});
    printf(" %d", epoll_wait(events, ready, 4, -1));
    struct pollfd polled = {server, POLLIN};
    poll(&polled, 1, -1);
    ioctl(server, FIONREAD, &waiting);
    char first[4] = "", second[16] = "...............";
    printf(" %lx %x %d %zd", ready[0].data.u64, polled.revents, waiting, readv(server, (struct iovec[]){{first, 3}, {second + 1, 9}}, 2));
    printf(" %s %s\n", first, second);

    static char large[64 << 20], drained[1 << 16];
    int ends[2];
    long moved = pipe2(ends, O_NONBLOCK);
    while (moved < (long)sizeof large && write(ends[1], large + moved, sizeof large - moved) > 0)
        moved += read(ends[0], drained, sizeof drained);
    printf("moved %ld\n", moved);

    int pair[2];
    socketpair(AF_UNIX, SOCK_DGRAM, 0, pair);
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control = {
        {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    int descriptor = 1;
    memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
    struct mmsghdr message = {{.msg_iov = &(struct iovec){"too long", 8}, 1, &control, sizeof control}};
    printf("%d", sendmmsg(pair[0], &message, 1, 0));
    memset(&control, 0, sizeof control);
    message.msg_hdr.msg_iov = &(struct iovec){first, 3};
    printf(" %u %zd", message.msg_len, recvmsg(pair[1], &message.msg_hdr, 0));
    printf(" %s %x\n", first, message.msg_hdr.msg_flags);
    fflush(stdout);
    memcpy(&descriptor, CMSG_DATA(&control.header), sizeof descriptor);
    dprintf(descriptor, "through the passed descriptor\n");
}
