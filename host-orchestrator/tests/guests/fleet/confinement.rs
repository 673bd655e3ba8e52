//! What a workload may ask of the guest's kernel.

use std::process::Command;

use super::service::{SERVER, Service};
use crate::image_builder::succeed;

/// Prints the error of each call. Without a filter, the first three succeed.
const PROBE: &str = r#"
#define _GNU_SOURCE
#include <errno.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
static void show(long result) { printf("%d ", result < 0 ? errno : 0); }
static void *idle(void *unused) { return unused; }
int main(void) {
    struct perf_event_attr clock = { .type = PERF_TYPE_SOFTWARE, .size = sizeof clock, .exclude_kernel = 1 };
    long child = syscall(SYS_clone, CLONE_NEWUSER | SIGCHLD, 0, 0, 0, 0);
    pthread_t thread;
    if (child == 0) _exit(0);
    show(child);
    show(syscall(SYS_perf_event_open, &clock, 0, -1, -1, 0));
    show(unshare(CLONE_NEWUSER));
    show(syscall(SYS_clone3, 0, 0));
    show(-pthread_create(&thread, 0, idle, 0));
}
"#;

#[test]
fn a_workload_gets_names_and_limits_and_no_user_namespace_or_performance_counter() {
    let service = Service::new();
    let folder = &service.0.write("probe.c", PROBE).folder;
    let mut cc = Command::new("cc");
    succeed(cc.args(["-static", "-s", "-pthread", "probe.c", "-o", "probe"]).current_dir(folder));
    let file = "path = '/probe', staging = 'probe', production = 'probe', mode = '0555'";
    service.configure(&format!("files = [{{ {file} }}]"));
    service.release("1", SERVER);
    service.run(&["enroll", "vm", "a"]);
    assert_eq!(service.ask("a", "/probe"), "1 1 1 38 0 ");
    assert!(service.ask("a", "cat /proc/1/status").contains("Seccomp:\t2\n"));

    let names = service.ask("a", "cat /etc/hostname /etc/hosts /etc/resolv.conf");
    assert!(
        names.starts_with("cfx\n127.0.0.1 localhost cfx\n::1 localhost\nnameserver "),
        "{names}"
    );
    assert_eq!(service.ask("a", "cat /proc/timer_list; echo /sys/firmware/*"), "/sys/firmware/*\n");
    let limits = service.ask("a", "cd /sys/fs/cgroup; echo max >pids.max; cat pids.max memory.max");
    let limits = Vec::from_iter(limits.lines().filter_map(|it| it.parse::<u64>().ok()));
    assert!(matches!(limits[..], [16384, bytes] if bytes < 2 << 30), "{limits:?}");
}
