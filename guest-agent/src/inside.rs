//! The two roles that the agent's binary has inside the container, whose image may hold no tool at all.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, thread};

use crate::context::Context;

/// Where the container sees the agent's binary.
pub const PATH: &str = "/.cfx/init";
pub const HOLD: &str = "hold";
pub const EXEC: &str = "exec";

/// The container's PID 1. The workload does not take this place, because the container has to outlive
/// a job, and because a PID 1 ignores the stop signal unless it handles it.
pub fn hold() -> io::Result<Infallible> {
    // SAFETY: ignoring a signal installs no handler. The kernel then reaps this process's orphans.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    loop {
        thread::park();
    }
}

/// `exec EXECUTABLE ARGV0 [ARG]...`, since crun cannot give a program another name than its file's.
pub fn exec(mut arguments: impl Iterator<Item = OsString>) -> io::Result<Infallible> {
    let (Some(executable), Some(name)) = (arguments.next(), arguments.next()) else {
        return Err(io::Error::other("no program to run"));
    };
    Err(Command::new(&executable).arg0(&name).args(arguments).exec())
        .cannot(format_args!("run {}", executable.display()))
}
