//! The container's seccomp filter, which crun compiles.
//!
//! The container shares its kernel with the agent's keys. It is denied what container engines deny:
//! calls that administer the machine, and those that open much of the kernel to any user. The kernel
//! is part of the measurement, so no call can appear that this list has not weighed.

use serde_json::{Value, json};

const DENIED: [&str; 45] = [
    // Namespaces and mounts
    "unshare",
    "setns",
    "mount",
    "umount2",
    "pivot_root",
    "open_tree",
    "move_mount",
    "fsopen",
    "fsconfig",
    "fsmount",
    "fspick",
    "mount_setattr",
    "open_by_handle_at",
    // Code and probes in the kernel
    "bpf",
    "perf_event_open",
    "userfaultfd",
    "io_uring_setup",
    "io_uring_enter",
    "io_uring_register",
    "init_module",
    "finit_module",
    "delete_module",
    "kexec_load",
    "kexec_file_load",
    "fanotify_init",
    // Keyrings
    "add_key",
    "keyctl",
    "request_key",
    // The machine
    "reboot",
    "swapon",
    "swapoff",
    "acct",
    "quotactl",
    "syslog",
    "vhangup",
    "iopl",
    "ioperm",
    "modify_ldt",
    "settimeofday",
    "clock_settime",
    "sethostname",
    "setdomainname",
    // Obsolete
    "uselib",
    "ustat",
    "sysfs",
];

pub fn filter() -> Value {
    let fail = |names: &[&str], error: i32| json!({ "names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": error });
    // Every other namespace takes a capability that the container lacks.
    let (mut new_user, flag) = (fail(&["clone"], libc::EPERM), libc::CLONE_NEWUSER);
    new_user["args"] =
        json!([{ "index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": flag, "valueTwo": flag }]);
    json!({
        "defaultAction": "SCMP_ACT_ALLOW",
        "architectures": ["SCMP_ARCH_X86_64"],
        // A filter cannot read the flags of `clone3`. This error makes C libraries use `clone`.
        "syscalls": [fail(&DENIED, libc::EPERM), new_user, fail(&["clone3"], libc::ENOSYS)],
    })
}
