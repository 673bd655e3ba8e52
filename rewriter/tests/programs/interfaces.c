// build: cc -O2
// Terminals, socket options, netlink, keys and the other calls whose arguments have shapes of their own.
#include "show.h"
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/fiemap.h>
#include <linux/filter.h>
#include <linux/fs.h>
#include <linux/keyctl.h>
#include <linux/tls.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <pty.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/time.h>
#include <sys/timex.h>
#include <time.h>

static void terminals(void)
{
    int master, slave;
    unsigned locked = 9;
    struct termios settings;
    struct winsize size;
    char line[16] = "";
    MUST(openpty(&master, &slave, NULL, NULL, &(struct winsize){24, 80}));
    SHOW(tcgetattr(slave, &settings) + settings.c_lflag);
    cfmakeraw(&settings);
    SHOW(tcsetattr(slave, TCSAFLUSH, &settings));
    SHOW(ioctl(slave, TIOCGWINSZ, &size) + size.ws_col);
    SHOW(ioctl(slave, TIOCGETD, &locked) + locked);
    /* Known only by the size that it encodes. */
    locked = 9;
    SHOW(ioctl(master, TIOCGPTLCK, &locked) + locked);
    SHOW(ioctl(master, _IOW('~', 1, int), 5));
    SHOW(write(master, "raw\r", 4) + read(slave, line, sizeof line) + line[3]);
}

static void socket_options(void)
{
    struct sock_filter cut[] = {BPF_STMT(BPF_LD | BPF_IMM, 0), BPF_STMT(BPF_RET, 4)}, back[3] = {{0}, {0}, {.k = 77}};
    int pair[2], any = socket(AF_INET, SOCK_DGRAM, 0);
    char text[16] = "";
    socklen_t length = 3;
    socketpair(AF_UNIX, SOCK_DGRAM, 0, pair);
    SHOW(setsockopt(pair[1], SOL_SOCKET, SO_ATTACH_FILTER, &(struct sock_fprog){2, cut}, sizeof(struct sock_fprog)));
    SHOW(getsockopt(pair[1], SOL_SOCKET, SO_GET_FILTER, back, &length));
    SHOW(write(pair[0], "truncated", 9) + read(pair[1], text, sizeof text));
    SAY("%s, %u steps: %u %u\n", text, length, back[1].k, back[2].k);

    struct ifreq requests[32];
    struct ifconf list = {sizeof requests, {(char *)requests}};
    SHOW(ioctl(any, SIOCGIFCONF, &list) + (list.ifc_req == requests));
    SAY("%d bytes, first %s\n", list.ifc_len, requests[0].ifr_name);
    struct ifaddrs *by_netlink;
    SHOW(getifaddrs(&by_netlink));
    SAY("%s %x\n", by_netlink->ifa_name, by_netlink->ifa_flags);
}

/* Where the kernel has no TLS, both programs are refused alike. */
static void kernel_tls(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct tls12_crypto_info_aes_gcm_128 keys = {{TLS_1_2_VERSION, TLS_CIPHER_AES_GCM_128}, .key = "0123456789abcde"};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    unsigned long record[8] = {0};
    bind(listener, (void *)&address, length), getsockname(listener, (void *)&address, &length), listen(listener, 1);
    MUST(connect(client, (void *)&address, length));
    SHOW(setsockopt(client, SOL_TCP, TCP_ULP, "tls", 4));
    SHOW(setsockopt(client, SOL_TLS, TLS_TX, &keys, sizeof keys));
    SHOW(write(client, "a record", 8) + read(accept(listener, NULL, NULL), record, sizeof record));
    SAY("%lx %lx\n", record[0], record[2]);
}

static void files(void)
{
    int file = open("/usr/include/stdio.h", O_RDONLY), mount;
    struct { struct fiemap map; struct fiemap_extent extents[2]; } layout = {{.fm_length = ~0ULL, .fm_extent_count = 2}};
    struct { struct file_handle head; unsigned char bytes[64]; } handle = {{64}};
    struct fsxattr attributes = {0};
    SHOW(ioctl(file, FS_IOC_FIEMAP, &layout) + layout.extents[0].fe_length);
    SHOW(ioctl(file, FS_IOC_FSGETXATTR, &attributes) + attributes.fsx_xflags);
    SHOW(name_to_handle_at(file, "", &handle.head, &mount, AT_EMPTY_PATH));
    SAY("%u %x\n", handle.head.handle_bytes, handle.bytes[0]);

    /* The kernel reads no further than the last open descriptor. */
    char *edge = (char *)anonymous(2 * PAGE, READ_WRITE, MAP_PRIVATE) + PAGE;
    fd_set *set = (fd_set *)edge - 1;
    munmap(edge, PAGE);
    FD_SET(file, set);
    SHOW(syscall(SYS_select, 1 << 20, set, NULL, NULL, NULL));
}

static void keys(void)
{
    char payload[16] = "";
    long key = syscall(SYS_add_key, "user", "cfx-test", "in the kernel", 13, KEY_SPEC_PROCESS_KEYRING);
    SHOW(syscall(SYS_keyctl, KEYCTL_READ, key, payload, sizeof payload));
    SAY("%s\n", payload);
}

static void clocks(void)
{
    struct timespec before, after, resolution;
    struct timeval between;
    struct timex state = {0};
    clock_gettime(CLOCK_REALTIME, &before), gettimeofday(&between, NULL), clock_gettime(CLOCK_REALTIME, &after);
    SHOW(before.tv_sec <= between.tv_sec && between.tv_sec <= after.tv_sec && labs(time(NULL) - after.tv_sec) < 60);
    SHOW(clock_getres(CLOCK_MONOTONIC, &resolution) + resolution.tv_nsec);
    SHOW(clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &after));
    SHOW(clock_gettime(12345, &after));
    SHOW(syscall(SYS_clock_gettime, CLOCK_REALTIME, NULL));
    SHOW(sched_getcpu() >= 0);
    SHOW(adjtimex(&state) >= 0 && state.tick > 0);
}

int main(void)
{
    unsigned long nodes[2] = {7, 7};
    unsigned scheduling[14] = {0};
    int mode = -1;
    terminals(), socket_options(), kernel_tls(), files(), keys(), clocks();
    SHOW(syscall(SYS_get_mempolicy, &mode, nodes, 65, NULL, 0) + mode + nodes[0] + nodes[1]);
    SHOW(syscall(SYS_sched_getattr, 0, scheduling, sizeof scheduling, 0) + scheduling[0]);
    SHOW(prctl(PR_GET_TSC, &mode) + mode);
    SHOW(syscall(400));
    /* A call leaves flags in R11, and nothing of what was there. */
    unsigned long flags = SYS_getpid;
    __asm__ volatile("mov $-1, %%r11; syscall; mov %%r11, %0" : "+a"(flags) : : "rcx", "r11");
    SHOW(flags & ~0x8d5);
}
