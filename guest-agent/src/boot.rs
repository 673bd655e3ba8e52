//! Turns the bare initramfs into a system that crun can work in.

use std::ffi::CStr;
use std::path::Path;
use std::{env, fs, io};

use rustix::mount::{MountFlags, mount, mount_bind, mount_move};
use rustix::process::{Resource, Rlimit, chroot, setrlimit};

use crate::context::Context;
use crate::network;

/// What container engines allow. The kernel's own limit of 4,096 is too low for servers.
const OPEN_FILES: u64 = 1 << 20;

pub fn prepare() -> io::Result<()> {
    leave_initramfs().cannot("leave the initramfs")?;
    mount_new("proc", "/proc", c"")?;
    mount_new("sysfs", "/sys", c"")?;
    mount_new("cgroup2", "/sys/fs/cgroup", c"")?;
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory +pids").cannot("limit memory")?;
    mount_new("devtmpfs", "/dev", c"")?;
    mount_new("tmpfs", "/run", c"mode=755,size=100%")?;
    setrlimit(Resource::Nofile, Rlimit { current: Some(OPEN_FILES), maximum: Some(OPEN_FILES) })?;
    // As under Docker, a server needs no privilege to bind a low port.
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    network::raise_loopback().cannot("configure the network")
}

pub fn mount_new(file_system: &str, target: impl AsRef<Path>, options: &CStr) -> io::Result<()> {
    let target = target.as_ref();
    fs::create_dir_all(target)?;
    mount(file_system, target, file_system, MountFlags::empty(), options)
        .cannot(format_args!("mount {}", target.display()))
}

/// `pivot_root`, which crun needs, refuses the kernel's first mount but accepts a copy of it.
fn leave_initramfs() -> io::Result<()> {
    fs::create_dir_all("/root")?;
    mount_bind("/", "/root")?;
    env::set_current_dir("/root")?;
    mount_move(".", "/")?;
    chroot(".")?;
    env::set_current_dir("/")
}
