//! Runs one command to its end, and leaves none of its process group behind.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};
use sha2::{Digest, Sha256};

use super::input::{CHUNK, Input};
use crate::interrupt::{self, Interrupted, POLL_INTERVAL};

/// How long background children may keep writing after the command itself has ended.
const STRAGGLER_GRACE: Duration = Duration::from_secs(2);
const TAIL_BYTES: usize = 2000;
const TAIL_LINES: usize = 10;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run the command: {0}")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited(ExitStatus),
    TimedOut(Duration),
}

impl Ending {
    pub fn is_success(self) -> bool {
        matches!(self, Self::Exited(status) if status.success())
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(status) => match (status.code(), status.signal()) {
                (Some(code), _) => write!(formatter, "exited with status {code}"),
                _ => write!(formatter, "was killed by {status}"),
            },
            Self::TimedOut(limit) => {
                let seconds = limit.as_secs();
                write!(
                    formatter,
                    "did not finish within {seconds} s and was stopped (see --timeout)"
                )
            }
        }
    }
}

/// Output may be large or secret, so only its hash is kept.
pub type Fingerprint = [u8; 32];

pub struct Finished {
    pub ending: Ending,
    pub stdout: Fingerprint,
    pub stderr: Fingerprint,
    /// The last lines of standard error, ready to append to a message.
    pub last_words: String,
}

pub fn run(mut command: Command, inputs: &mut [Input], limit: Duration) -> Result<Finished, Error> {
    let mut group = Group::start(&mut command, inputs)?;
    let mut captures = [
        Capture::of(group.leader.stdout.take().map(OwnedFd::from)),
        Capture::of(group.leader.stderr.take().map(OwnedFd::from)),
    ];
    let started = Instant::now();
    let mut exited: Option<Instant> = None;
    loop {
        interrupt::check()?;
        if exited.is_none() && group.leader_has_exited()? {
            exited = Some(Instant::now());
        }
        let drained = captures.iter().all(|capture| capture.pipe.is_none());
        let is_over = match exited {
            Some(exited) => drained || exited.elapsed() > STRAGGLER_GRACE,
            None => started.elapsed() > limit,
        };
        if is_over {
            break;
        }
        let pipes = captures.iter().filter_map(Capture::awaited);
        let mut awaited: Vec<_> = pipes.chain(inputs.iter().filter_map(Input::awaited)).collect();
        // A process closes its pipes a moment before it can be waited for.
        wait_for(&mut awaited, if drained { POLL_INTERVAL / 10 } else { POLL_INTERVAL })?;
        captures.iter_mut().try_for_each(Capture::pump)?;
        inputs.iter_mut().try_for_each(Input::pump)?;
    }
    let status = group.end()?;
    inputs.iter_mut().try_for_each(Input::end_run)?;
    let ending = if exited.is_some() { Ending::Exited(status) } else { Ending::TimedOut(limit) };
    let last_words = captures[1].last_words();
    let [stdout, stderr] = captures.map(|capture| capture.hash.finalize().into());
    Ok(Finished { ending, stdout, stderr, last_words })
}

/// Whether one of `awaited` became ready within `patience`.
pub fn wait_for(awaited: &mut [PollFd], patience: Duration) -> io::Result<bool> {
    match poll(awaited, Some(&Timespec::try_from(patience).map_err(io::Error::other)?)) {
        Ok(ready) => Ok(ready > 0),
        Err(Errno::INTR) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// The leader is reaped only after the group is killed, so the group's id is still ours by then.
struct Group {
    leader: Child,
    reaped: bool,
}

impl Group {
    fn start(command: &mut Command, inputs: &mut [Input]) -> io::Result<Self> {
        let handed = inputs.iter_mut().map(|input| Ok((input.begin_run()?, input.number)));
        let handed = handed.collect::<io::Result<Vec<_>>>()?;
        let prepare = move || {
            // Without a controlling terminal a password prompt fails at once instead of hanging.
            process::setsid()?;
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            for (descriptor, number) in &handed {
                // SAFETY: this replaces a descriptor that cfxctl inherited and no object owns.
                if unsafe { libc::dup2(descriptor.as_raw_fd(), *number) } < 0 {
                    return Err(io::Error::last_os_error());
                }
            }
            Ok(())
        };
        // SAFETY: `prepare` makes only system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(prepare) };
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(Self { leader: command.spawn()?, reaped: false })
    }

    fn leader_has_exited(&self) -> io::Result<bool> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        Ok(process::waitid(WaitId::Pid(Pid::from_child(&self.leader)), options)?.is_some())
    }

    fn end(&mut self) -> io::Result<ExitStatus> {
        if !std::mem::replace(&mut self.reaped, true) {
            // This fails only if nothing is left that we may kill.
            let _ = process::kill_process_group(Pid::from_child(&self.leader), Signal::KILL);
        }
        self.leader.wait()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

struct Capture {
    /// `None` after the end of the output.
    pipe: Option<File>,
    hash: Sha256,
    tail: Vec<u8>,
}

impl Capture {
    fn of(pipe: Option<OwnedFd>) -> Self {
        Self { pipe: pipe.map(File::from), hash: Sha256::new(), tail: Vec::new() }
    }

    fn awaited(&self) -> Option<PollFd<'_>> {
        Some(PollFd::new(self.pipe.as_ref()?, PollFlags::IN))
    }

    fn pump(&mut self) -> io::Result<()> {
        let is_ready = wait_for(&mut Vec::from_iter(self.awaited()), Duration::ZERO)?;
        let Some(pipe) = self.pipe.as_mut().filter(|_| is_ready) else { return Ok(()) };
        let mut chunk = [0; CHUNK];
        let length = pipe.read(&mut chunk)?;
        if length == 0 {
            self.pipe = None;
        }
        self.hash.update(&chunk[..length]);
        self.tail.extend_from_slice(&chunk[..length]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        Ok(())
    }

    fn last_words(&self) -> String {
        let text = String::from_utf8_lossy(&self.tail);
        let text = text.replace(|it: char| it.is_control() && !matches!(it, '\n' | '\t'), "?");
        let lines: Vec<_> = text.trim_end().lines().collect();
        match &lines[lines.len().saturating_sub(TAIL_LINES)..] {
            [] => String::new(),
            last => format!("; its standard error ends:\n  | {}", last.join("\n  | ")),
        }
    }
}
