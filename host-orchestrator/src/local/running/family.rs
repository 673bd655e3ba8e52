//! A command with every process that descends from it, all of which are killed when this is dropped.

use std::ffi::OsStr;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{self, Pid};

use super::capture::{Capture, wait_for};
use super::input::Input;
use super::keeper::{self, Member, Notice};
use super::usage::Usage;

pub struct Family {
    keeper: Child,
    line: UnixStream,
    first: i32,
    /// The command itself and the orphans that it left, in the order in which they ended.
    ended: Vec<Notice>,
    is_gone: bool,
}

impl Family {
    /// Returns its standard output and error too. `name` is the command's `argv[0]`.
    pub fn start(
        command: &Command,
        name: &OsStr,
        inputs: &mut [Input],
    ) -> io::Result<(Self, [Capture; 2])> {
        let handed = inputs.iter_mut().map(|input| Ok((input.begin_run()?, input.number)));
        let handed = handed.collect::<io::Result<Vec<_>>>()?;
        let (line, keepers_end) = UnixStream::pair()?;
        let mut command = keeper::around(command, name, keepers_end.as_raw_fd());
        let prepare = move || {
            // Whatever ends our process group must leave the keeper to clean up.
            process::setsid()?;
            fcntl_setfd(&keepers_end, FdFlags::empty())?;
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
        let mut keeper = command.spawn()?;
        // It holds the keeper's end of the line.
        drop(command);
        let pipes = [keeper.stdout.take().map(OwnedFd::from), keeper.stderr.take().map(Into::into)];
        let mut family = Self { keeper, line, first: 0, ended: Vec::new(), is_gone: false };
        match Notice::receive(&family.line)? {
            Notice { pid: 0, code, .. } => return Err(io::Error::from_raw_os_error(code)),
            Notice { pid, .. } => family.first = pid,
        }
        Ok((family, pipes.map(Capture::of)))
    }

    pub fn awaited(&self) -> Option<PollFd<'_>> {
        (!self.is_gone).then(|| PollFd::new(&self.line, PollFlags::IN))
    }

    /// Takes in the keeper's notices without blocking.
    pub fn pump(&mut self) -> io::Result<()> {
        while wait_for(&mut Vec::from_iter(self.awaited()), Duration::ZERO)? {
            match Notice::receive(&self.line) {
                Ok(notice) => self.ended.push(notice),
                Err(_) if self.status().is_some() => self.is_gone = true,
                Err(_) => return Err(io::Error::other("its parent process was killed")),
            }
        }
        Ok(())
    }

    /// How the command itself ended, if it has.
    pub fn status(&self) -> Option<ExitStatus> {
        self.status_of(Pid::from_raw(self.first)?)
    }

    pub fn status_of(&self, head: Pid) -> Option<ExitStatus> {
        let notice = self.ended.iter().find(|notice| notice.pid == head.as_raw_pid())?;
        Some(ExitStatus::from_raw(notice.code))
    }

    /// How the last process ended, once none is left.
    pub fn last_status(&self) -> Option<ExitStatus> {
        self.ended.last().filter(|_| self.is_gone).map(|last| ExitStatus::from_raw(last.code))
    }

    /// Of the processes that have ended. Wall-clock time is that of the command itself.
    pub fn usage(&self) -> Usage {
        let first = self.ended.iter().find(|notice| notice.pid == self.first);
        let all = || self.ended.iter().map(|notice| notice.usage);
        Usage {
            wall: first.map_or(Duration::ZERO, |notice| notice.usage.wall),
            processor: all().map(|usage| usage.processor).sum(),
            peak_bytes: all().map(|usage| usage.peak_bytes).max().unwrap_or(0),
        }
    }

    pub fn is_gone(&self) -> bool {
        self.is_gone
    }

    pub fn members(&self) -> Vec<Member> {
        keeper::descendants(Pid::from_child(&self.keeper))
    }

    /// The members without a parent in the family: the command itself, and its daemons.
    pub fn heads(&self) -> Vec<Member> {
        let keeper = Pid::from_child(&self.keeper);
        self.members().into_iter().filter(|member| member.parent == keeper).collect()
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        let _ = self.line.shutdown(Shutdown::Both);
        let _ = self.keeper.wait();
    }
}
