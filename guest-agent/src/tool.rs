//! Runs a program of the initramfs to its end.

use std::io::{self, Write};
use std::process::{Command, Stdio};

use crate::context::Context;

pub fn run(program: &str, arguments: &[&str], input: &str) -> io::Result<()> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().cannot(format_args!("run {program}"))?;
    // A program that stops reading says why itself.
    let _ = child.stdin.take().map(|mut pipe| pipe.write_all(input.as_bytes()));
    let ended = child.wait_with_output()?;
    if ended.status.success() {
        return Ok(());
    }
    Err(io::Error::other(format!("{program}: {}", String::from_utf8_lossy(&ended.stderr).trim())))
}
