//! The OCI runtime configuration that crun reads.

use cfx_formats::agent::{Process, User};
use serde_json::{Value, json};

use crate::files::Bind;
use crate::{inside, seccomp};

pub const HOSTNAME: &str = "cfx";

/// What Docker grants a container's root user, without the making of devices, since no device filter is set,
/// and without raw sockets, which would get past the firewall.
const ROOT_CAPABILITIES: [&str; 12] = [
    "CAP_AUDIT_WRITE",
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_NET_BIND_SERVICE",
    "CAP_SETFCAP",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
    "CAP_SYS_CHROOT",
];

/// The container shares the guest's network, since it is the guest's only one.
pub fn container<'a>(root: &str, binds: impl Iterator<Item = &'a Bind>) -> Value {
    let mount = |kind: &str, destination: &str, options: &[&str]| json!({ "type": kind, "source": kind, "destination": destination, "options": options });
    let mut mounts = vec![
        mount("proc", "/proc", &["nosuid", "noexec", "nodev"]),
        mount("tmpfs", "/dev", &["nosuid", "mode=755"]),
        mount("devpts", "/dev/pts", &["nosuid", "noexec", "newinstance", "ptmxmode=0666"]),
        mount("tmpfs", "/dev/shm", &["nosuid", "nodev", "mode=1777"]),
        mount("mqueue", "/dev/mqueue", &["nosuid", "noexec", "nodev"]),
        mount("sysfs", "/sys", &["nosuid", "noexec", "nodev", "ro"]),
    ];
    mounts.extend(binds.map(|bind| {
        json!({
            "type": "bind",
            "source": bind.source,
            "destination": bind.destination,
            "options": ["bind", if bind.writable { "rw" } else { "ro" }],
        })
    }));
    json!({
        "ociVersion": "1.0.2",
        "hostname": HOSTNAME,
        "root": { "path": root },
        "process": {
            "args": [inside::PATH, inside::HOLD],
            "cwd": "/",
            "user": { "uid": 0, "gid": 0 },
        },
        "mounts": mounts,
        "linux": {
            "seccomp": seccomp::filter(),
            "namespaces": (["pid", "mount", "ipc", "uts"].map(|kind| json!({ "type": kind }))),
            "readonlyPaths": ["/proc/sys", "/proc/irq", "/proc/bus"],
            "maskedPaths": ["/proc/acpi", "/proc/kcore", "/proc/timer_list", "/sys/firmware"],
        },
    })
}

pub fn process(process: &Process) -> Value {
    let User { uid, gid, groups } = &process.user;
    let executable = process.executable.to_string_lossy();
    let mut arguments = vec![inside::PATH, inside::EXEC, &executable];
    arguments.extend(process.arguments.iter().map(String::as_str));
    let environment = process.environment.iter().map(|(name, value)| format!("{name}={value}"));
    let held: &[&str] = if *uid == 0 { &ROOT_CAPABILITIES } else { &[] };
    json!({
        "args": arguments,
        "env": environment.collect::<Vec<_>>(),
        "cwd": process.directory,
        "user": { "uid": uid, "gid": gid, "additionalGids": groups, "umask": 0o022 },
        "capabilities": { "bounding": ROOT_CAPABILITIES, "effective": held, "permitted": held },
    })
}
