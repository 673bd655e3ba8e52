//! Reads a value that may be secret, from a file, a pipe or a command. It touches no disk on the way,
//! and no source can make `cfxctl` wait for good.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use super::interrupt;
use super::janitor::ProcessGroup;
use super::tool::last_lines;

/// These values are held in memory, here and in the guest.
const LARGEST: u64 = 256 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let path = path.to_owned();
    // Even opening a pipe waits for its writer.
    let reading = in_background(move || File::open(path))?;
    wait(Instant::now(), || received(&reading))
}

/// What the command prints. It fails unless that is something and the command succeeds.
pub fn printed_by(mut command: Command) -> io::Result<Vec<u8>> {
    let [(stdout, stdout_end), (stderr, stderr_end)] = [io::pipe()?, io::pipe()?];
    let mut group =
        ProcessGroup::spawn(command.stdin(Stdio::null()).stdout(stdout_end).stderr(stderr_end))?;
    // It holds our copies of the pipes' ends.
    drop(command);
    let (start, value, complaint) =
        (Instant::now(), in_background(|| Ok(stdout))?, in_background(|| Ok(stderr))?);
    let value = wait(start, || received(&value))?;
    let status = wait(start, || group.try_wait())?;
    drop(group);
    if !status.success() {
        let said = last_lines(&wait(start, || received(&complaint)).unwrap_or_default());
        return Err(io::Error::other(format!("it ended with {status}: {said}")));
    }
    if value.is_empty() { Err(io::Error::other("it printed nothing")) } else { Ok(value) }
}

type Reading = Receiver<io::Result<Vec<u8>>>;

fn in_background<R: Read>(
    open: impl FnOnce() -> io::Result<R> + Send + 'static,
) -> io::Result<Reading> {
    let (sender, receiver) = mpsc::channel();
    let read = || {
        let mut value = Vec::new();
        if open()?.take(LARGEST + 1).read_to_end(&mut value)? as u64 > LARGEST {
            return Err(io::Error::other(format!("it is larger than {} MiB", LARGEST >> 20)));
        }
        Ok(value)
    };
    thread::Builder::new().spawn(move || sender.send(read()))?;
    Ok(receiver)
}

fn received(reading: &Reading) -> io::Result<Option<Vec<u8>>> {
    match reading.try_recv() {
        Err(TryRecvError::Empty) => Ok(None),
        outcome => outcome.map_err(io::Error::other)?.map(Some),
    }
}

fn wait<T>(start: Instant, mut look: impl FnMut() -> io::Result<Option<T>>) -> io::Result<T> {
    while start.elapsed() < PATIENCE {
        if let Some(value) = look()? {
            return Ok(value);
        }
        interrupt::sleep((start.elapsed() / 2).min(interrupt::POLL_INTERVAL))
            .map_err(io::Error::other)?;
    }
    Err(io::Error::other(format!("it did not end within {} s", PATIENCE.as_secs())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_output_of_a_command_that_succeeds_is_a_value() {
        let run = |script: &str| {
            let mut shell = Command::new("sh");
            shell.args(["-c", script]);
            printed_by(shell).map_err(|error| error.to_string())
        };
        assert_eq!(run("echo warning >&2; printf 'a\\0b\\n'").unwrap(), b"a\0b\n");
        let failure = run("echo half a key; echo sealed >&2; exit 2").unwrap_err();
        assert!(failure.ends_with("2: sealed") && !failure.contains("half"), "{failure}");
        assert_eq!(run("true").unwrap_err(), "it printed nothing");
        assert!(run("cat /dev/zero").unwrap_err().contains("larger than"));
    }
}
