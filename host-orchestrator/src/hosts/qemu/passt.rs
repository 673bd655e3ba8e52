//! passt, which turns a guest's frames into this machine's sockets without any privilege.

use std::fmt::Display;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use cfx_formats::doctor::Finding;
use cfx_formats::doctor::NeededBy::PrivateNetworks;
use cfx_formats::enrollment::PublishedPort;
use cfx_formats::network::{Interface, PRIVATE_DNS, PRIVATE_GATEWAY};
use tempfile::NamedTempFile;

use crate::hosts::Error;
use crate::system::interrupt::{self, POLL_INTERVAL};
use crate::system::janitor::ProcessGroup;
use crate::system::tool;

const PASST: &str = "passt";

/// For a start and an end, on an overloaded machine.
const PATIENCE: Duration = Duration::from_secs(60);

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

/// Runs passt as for a guest that leaves at once. Only that shows whether it may make its namespaces.
pub fn finding() -> Result<Finding, Error> {
    let finding = |found: &dyn Display| PrivateNetworks.finding(PASST, found);
    if let Err(error) = require() {
        let missing = matches!(error, tool::Error::Missing { .. });
        let found = if missing { "is missing".into() } else { error.to_string() };
        return Ok(finding(&found).lacking("as root, run: apt-get install passt"));
    }
    let log = NamedTempFile::new().map_err(Error::Process)?;
    let (mut passt, socket) = start(&[], log.as_file())?;
    drop(socket);
    let begin = Instant::now();
    let status = loop {
        match passt.try_wait().map_err(Error::Process)? {
            None if begin.elapsed() < PATIENCE => interrupt::sleep(POLL_INTERVAL)?,
            status => break status,
        }
    };
    if status.is_some_and(|it| it.success()) {
        return Ok(finding(&"runs, in a user namespace of its own"));
    }
    let said = tool::last_lines(&fs::read(log.path()).map_err(Error::at(log.path()))?);
    Ok(finding(&format_args!("does not run: {said}")).lacking(
        "passt needs user namespaces: set the sysctls user.max_user_namespaces and \
         kernel.unprivileged_userns_clone above 0, and run outside any chroot or container that denies \
         them; guests with --bridge, --tap or --connect need no passt",
    ))
}
