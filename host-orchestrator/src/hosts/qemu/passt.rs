//! passt, which turns a guest's frames into this machine's sockets without any privilege.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use cfx_formats::enrollment::PublishedPort;
use cfx_formats::network::{Interface, PRIVATE_DNS, PRIVATE_GATEWAY};

use crate::hosts::Error;
use crate::system::janitor::ProcessGroup;
use crate::system::tool;

const PASST: &str = "passt";

/// Returns passt, and the socket for QEMU. passt ends when that is closed. No port may be 0.
pub fn start(ports: &[PublishedPort], log: &File) -> Result<(ProcessGroup, OwnedFd), Error> {
    let (ours, theirs) = UnixStream::pair().map_err(Error::Process)?;
    let subnet = Interface::PRIVATE.subnet;
    // It closes the standard descriptors, so its socket is moved to another.
    let mut command = Command::new("/bin/sh");
    command.args(["-c", r#"exec "$0" --fd 3 "$@" 3<&0 </dev/null"#, PASST]);
    command.args(["--foreground", "--quiet", "--ipv4-only", "--no-dhcp", "--no-icmp"]);
    // It takes nothing from the interface that it is told here, and so needs no route on this machine.
    command.args(["--interface=lo", "--mac-addr=52:55:0a:00:02:02"]).args([
        format!("--address={}", subnet.address),
        format!("--netmask={}", subnet.prefix),
        format!("--gateway={PRIVATE_GATEWAY}"),
        format!("--dns-forward={PRIVATE_DNS}"),
    ]);
    command.args(ports.iter().map(|PublishedPort { guest, host, address, protocol }| {
        format!("--{}-ports={address}/{host}:{guest}", protocol.name())
    }));
    // Started by root it becomes nobody, who cannot have a low port.
    let needs_root =
        ports.iter().any(|port| port.host < 1024) && rustix::process::geteuid().is_root();
    command.args(needs_root.then_some("--runas=0"));
    let log = || log.try_clone().map_err(Error::Process);
    command.stdin(OwnedFd::from(theirs)).stdout(log()?).stderr(log()?);
    let passt = ProcessGroup::spawn(command.current_dir("/")).map_err(Error::Process)?;
    Ok((passt, ours.into()))
}

/// Fails if passt is not installed.
pub fn require() -> Result<(), tool::Error> {
    tool::run(Command::new(PASST).arg("--version"), PASST, |_| {}).map(drop)
}
