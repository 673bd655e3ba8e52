//! What has to hold for a server to count as ready.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::agent::Process;
use crate::listeners::Listeners;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    /// Something listens on this TCP port, where the host can reach it.
    Published(u16),
    Port(u16),
    /// Something is bound to this UDP port, where the host can reach it.
    Datagrams(u16),
    Socket(PathBuf),
    Succeeds(Process),
}

/// Says what is wrong, if anything is. `run` gives a command's exit status, or nothing if it is slow.
pub fn first_unmet<E>(
    checks: &[Check],
    listeners: &Listeners,
    mut run: impl FnMut(&Process) -> Result<Option<i32>, E>,
) -> Result<Option<String>, E> {
    let on = |port: &u16| listeners.on_port(*port);
    for check in checks {
        return Ok(Some(match check {
            Check::Published(port) | Check::Port(port) if on(port).next().is_none() => {
                format!("nothing listens on port {port}")
            }
            Check::Published(port) if on(port).all(|it| it.ip().to_canonical().is_loopback()) => {
                format!("it listens on port {port} of its own loopback only; make it use 0.0.0.0")
            }
            Check::Datagrams(port)
                if !listeners
                    .udp
                    .iter()
                    .any(|it| it.port() == *port && !it.ip().to_canonical().is_loopback()) =>
            {
                format!("nothing listens on UDP port {port} of 0.0.0.0")
            }
            Check::Socket(path) if !listeners.unix.contains(path) => {
                format!("nothing listens on {}", path.display())
            }
            Check::Succeeds(process) => match (process.arguments.join(" "), run(process)?) {
                (_, Some(0)) => continue,
                (command, Some(status)) => format!("`{command}` ends with {}", ending(status)),
                (command, None) => format!("`{command}` has not succeeded"),
            },
            Check::Published(_) | Check::Port(_) | Check::Datagrams(_) | Check::Socket(_) => {
                continue;
            }
        }));
    }
    Ok(None)
}

pub fn ending(status: i32) -> String {
    match status {
        129..=192 => format!("status {status} (signal {})", status - 128),
        _ => format!("status {status}"),
    }
}
