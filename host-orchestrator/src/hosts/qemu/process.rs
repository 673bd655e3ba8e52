//! A process that a later `cfxctl` can tell from any other that gets its number.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};
use std::{fs, io};

use cfx_formats::document::Document;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

/// Freeing a large guest's memory takes a while.
const EXIT_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pid: u32,
    boot_id: String,
    /// In clock ticks since that boot.
    started: u64,
}

impl Document for Process {
    const KIND: &'static str = "QEMU process";
    const VERSION: u32 = 1;
}

impl Process {
    /// The number is a child's that has not been waited for, and so cannot have been reused.
    pub fn of_child(pid: u32) -> io::Result<Self> {
        Self::numbered(pid)?.ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn numbered(pid: u32) -> io::Result<Option<Self>> {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into();
        let stat = match fs::read(format!("/proc/{pid}/stat")) {
            Err(cause)
                if matches!(Errno::from_io_error(&cause), Some(Errno::NOENT | Errno::SRCH)) =>
            {
                return Ok(None);
            }
            stat => String::from_utf8_lossy(&stat?).into_owned(),
        };
        // The 22nd field. The second is a name in brackets, which may hold anything.
        let started = stat.rsplit(')').next().and_then(|rest| rest.split_whitespace().nth(19));
        let started = started.and_then(|it| it.parse().ok()).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Some(Self { pid, boot_id, started }))
    }

    /// The descriptor is opened before the identity is compared, so it cannot be a successor's.
    fn open(&self) -> io::Result<Option<OwnedFd>> {
        let Some(pid) = i32::try_from(self.pid).ok().and_then(Pid::from_raw) else {
            return Ok(None);
        };
        let opened = pidfd_open(pid, PidfdFlags::empty());
        let is_ours = Self::numbered(self.pid)?.as_ref() == Some(self);
        Ok(is_ours.then_some(opened).transpose()?)
    }

    pub fn is_alive(&self) -> io::Result<bool> {
        Ok(!self.ends_within(Duration::ZERO)?)
    }

    /// A process that nobody has waited for yet counts as ended.
    pub fn ends_within(&self, patience: Duration) -> io::Result<bool> {
        let Some(process) = self.open()? else { return Ok(true) };
        let start = Instant::now();
        loop {
            let left = Timespec::try_from(patience.saturating_sub(start.elapsed()));
            let left = left.map_err(io::Error::other)?;
            match poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&left)) {
                Err(Errno::INTR) => {}
                ready => return Ok(ready? > 0),
            }
        }
    }

    /// Returns once it has ended.
    pub fn kill(&self) -> io::Result<()> {
        match self.open()?.map(|process| pidfd_send_signal(process, Signal::KILL)) {
            None | Some(Err(Errno::SRCH)) => Ok(()),
            Some(Err(cause)) => Err(cause.into()),
            Some(Ok(())) if self.ends_within(EXIT_PATIENCE)? => Ok(()),
            Some(Ok(())) => Err(io::Error::other("it does not end")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn another_process_with_the_same_number_is_left_alone() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let process = Process::of_child(child.id()).unwrap();
        let earlier = Process { started: process.started - 1, ..process.clone() };
        let before_a_reboot = Process { boot_id: "another".into(), ..process.clone() };
        for namesake in [earlier, before_a_reboot] {
            assert!(!namesake.is_alive().unwrap());
            namesake.kill().unwrap();
            assert!(!process.ends_within(Duration::from_millis(50)).unwrap());
        }
        process.kill().unwrap();
        assert!(!process.is_alive().unwrap());
        assert!(!child.wait().unwrap().success());
        process.kill().unwrap();
    }
}
