//! Runs `virsh`.

use std::process::Command;
use std::time::Duration;

use super::Uri;
use crate::hosts::Error;
use crate::system::interrupt;
use crate::system::tool;

pub const PACKAGE: &str = "libvirt-clients";

/// Enough to upload a kernel over a slow link.
const PATIENCE: Duration = Duration::from_secs(300);

pub fn command(uri: &Uri, arguments: &[&str]) -> Command {
    let mut virsh = Command::new("virsh");
    virsh.args(["--quiet", "--connect", uri.as_str()]).args(arguments);
    // Its output is read, so it must not be translated.
    virsh.env("LC_ALL", "C.UTF-8").env_remove("LANGUAGE");
    virsh
}

pub fn ask(uri: &Uri, arguments: &[&str]) -> Result<String, Error> {
    run(&mut command(uri, arguments), uri)
}

/// Returns the output of a command that succeeds.
pub fn run(command: &mut Command, uri: &Uri) -> Result<String, Error> {
    run_within(command, uri, PATIENCE)
}

pub fn run_within(command: &mut Command, uri: &Uri, patience: Duration) -> Result<String, Error> {
    let ended = tool::capture(command, b"", patience, |_| {});
    interrupt::check()?;
    match ended.map_err(|cause| tool::Error::starting(command, PACKAGE, cause))? {
        Some(output) if output.status.success() => {
            Ok(String::from_utf8_lossy(&output.stdout).into())
        }
        Some(output) if output.stderr.is_empty() => Err(uri.failure(output.status)),
        Some(output) => {
            let said = tool::last_lines(&output.stderr);
            let lines = said.lines().map(|line| line.trim().trim_start_matches("error: "));
            Err(uri.failure(Vec::from_iter(lines).join(": ")))
        }
        None => Err(uri.failure(format_args!("no answer within {} s", patience.as_secs()))),
    }
}
