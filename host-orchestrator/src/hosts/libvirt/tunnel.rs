//! Forwards a remote guest's ports to this machine, through the login that libvirt uses.

use std::io::{self, Read, Seek};
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use cfx_formats::enrollment::PublishedPort;

use super::Uri;
use crate::hosts::{Error, LocalPorts, network};
use crate::system::interrupt::{self, POLL_INTERVAL};
use crate::system::janitor::ProcessGroup;
use crate::system::tool;

const PATIENCE: Duration = Duration::from_secs(60);

/// ssh runs this here once it listens. A trial connection would reach the workload.
const ANNOUNCE: &str = "LocalCommand=echo listening";

pub fn tunnel(uri: &Uri, remote: &[PublishedPort]) -> Result<LocalPorts, Error> {
    uri.check_ports_in_reach()?;
    let any = remote.iter().map(|port| PublishedPort { host: 0, ..*port });
    let ports = network::free_here(&Vec::from_iter(any))?;
    let failure = |said: String| Error::Tunnel { uri: uri.as_str().into(), said };
    let broken = |cause: io::Error| failure(cause.to_string());

    let (printed, mut said) = (tempfile::tempfile(), tempfile::tempfile().map_err(broken)?);
    let printed = printed.map_err(broken)?;
    let mut command = command(uri, ports.iter().zip(remote).map(|it| (it.0.host, it.1.host)));
    command.stdin(Stdio::null()).stdout(printed.try_clone().map_err(broken)?);
    command.stderr(said.try_clone().map_err(broken)?);
    let mut ssh = ProcessGroup::spawn(&mut command)
        .map_err(|cause| tool::Error::starting(&command, "openssh-client", cause))?;
    let start = Instant::now();
    while printed.metadata().map_err(broken)?.len() == 0 {
        if ssh.try_wait().map_err(broken)?.is_some() {
            let mut words = Vec::new();
            said.rewind().and_then(|()| said.read_to_end(&mut words)).map_err(broken)?;
            return Err(failure(tool::last_lines(&words)));
        } else if start.elapsed() > PATIENCE {
            return Err(failure(format!("no answer within {} s", PATIENCE.as_secs())));
        }
        interrupt::sleep(POLL_INTERVAL)?;
    }
    Ok(LocalPorts { ports, _tunnel: Some(ssh) })
}

/// Reads the URI as libvirt does.
fn command(uri: &Uri, forwards: impl Iterator<Item = (u16, u16)>) -> Command {
    let mut ssh = Command::new(uri.parameter("command").unwrap_or("ssh"));
    // A shared connection would keep the forwards after this process has gone.
    let settings = ["BatchMode=yes", "ControlPath=none", "ExitOnForwardFailure=yes"];
    let announcing = ["PermitLocalCommand=yes", ANNOUNCE];
    let is_trusting = uri.parameter("no_verify").is_some_and(|value| value != "0");
    let trusting = is_trusting.then_some("StrictHostKeyChecking=no");
    ssh.args(settings.into_iter().chain(announcing).chain(trusting).flat_map(|it| ["-o", it]));
    ssh.args(uri.user.iter().flat_map(|user| ["-l", user]));
    ssh.args(uri.port.iter().flat_map(|port| ["-p".into(), port.to_string()]));
    ssh.args(uri.parameter("keyfile").into_iter().flat_map(|file| ["-i", file]));
    for (here, there) in forwards {
        ssh.arg("-L").arg(format!("{0}:{here}:{0}:{there}", Ipv4Addr::LOCALHOST));
    }
    ssh.args(["-N", "--", &uri.host]);
    ssh
}
