//! Runs a program of this machine to its end, while minding Ctrl-C.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileExt;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use crate::system::interrupt::{self, Interrupted, POLL_INTERVAL};
use crate::system::janitor::ProcessGroup;

const EXCERPT_LINES: usize = 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{program} is missing; as root, run: apt-get install {package}")]
    Missing { program: String, package: &'static str },
    #[error("cannot run {program}: {cause}")]
    Io { program: String, cause: io::Error },
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

impl Error {
    /// Why `command`, whose program is in the Debian package `package`, did not start.
    pub fn starting(command: &Command, package: &'static str, cause: io::Error) -> Self {
        let program = command.get_program().display().to_string();
        match cause.kind() {
            io::ErrorKind::NotFound => Self::Missing { program, package },
            _ => Self::Io { program, cause },
        }
    }
}

/// Returns the standard output of a tool that succeeds. `watch` is shown its standard error so far.
pub fn run(
    command: &mut Command,
    package: &'static str,
    watch: impl FnMut(&[u8]),
) -> Result<Vec<u8>, Error> {
    let ended = capture(command, b"", Duration::MAX, watch);
    interrupt::check()?;
    match ended.map_err(|cause| Error::starting(command, package, cause))? {
        Some(output) if output.status.success() => Ok(output.stdout),
        Some(output) if !output.stderr.is_empty() => Err(Error::Failed(last_lines(&output.stderr))),
        _ => Err(Error::Failed(format!("{} failed", command.get_program().display()))),
    }
}

/// Returns nothing if the time runs out.
pub fn capture(
    command: &mut Command,
    input: &[u8],
    patience: Duration,
    mut watch: impl FnMut(&[u8]),
) -> io::Result<Option<Output>> {
    // Files, unlike pipes, need no thread to keep them from filling up.
    let [mut stdin, stdout, stderr] =
        [tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?];
    stdin.write_all(input)?;
    stdin.rewind()?;
    command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut group = ProcessGroup::spawn(command)?;
    let start = Instant::now();
    while start.elapsed() < patience {
        if let Some(status) = group.try_wait()? {
            return Ok(Some(Output {
                status,
                stdout: contents(&stdout)?,
                stderr: contents(&stderr)?,
            }));
        }
        watch(&contents(&stderr)?);
        interrupt::sleep(POLL_INTERVAL).map_err(io::Error::other)?;
    }
    Ok(None)
}

/// Leaves the offset alone, which the writer shares.
fn contents(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

/// The end of some output, without the control characters that would steer a terminal.
pub fn last_lines(output: &[u8]) -> String {
    let end = String::from_utf8_lossy(&output[output.len().saturating_sub(4096)..]);
    let text = end.replace(|it: char| it.is_control() && it != '\n' && it != '\t', "");
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    lines[lines.len().saturating_sub(EXCERPT_LINES)..].join("\n  ")
}
