//! A running command: feeds it, takes in its output, and stops it.

use std::ffi::OsStr;
use std::io;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::event::PollFd;
use rustix::process::Signal;

use super::capture::{Capture, wait_for};
use super::family::Family;
use super::input::Input;
use crate::system::interrupt::{self, POLL_INTERVAL};

/// How long background children may keep writing after the command itself has ended.
pub const STRAGGLER_GRACE: Duration = Duration::from_secs(2);

pub struct Running<'a> {
    pub family: Family,
    pub stdout: Capture,
    pub stderr: Capture,
    inputs: &'a mut [Input],
}

pub struct Stopped {
    /// The first failure among the processes that got the stop signal.
    pub failure: Option<ExitStatus>,
    /// The names of the processes that outlasted the grace period.
    pub survivors: Vec<String>,
}

impl<'a> Running<'a> {
    /// `name` is the command's `argv[0]`.
    pub fn start(command: &Command, name: &OsStr, inputs: &'a mut [Input]) -> io::Result<Self> {
        let (family, [stdout, stderr]) = Family::start(command, name, inputs)?;
        Ok(Self { family, stdout, stderr, inputs })
    }

    /// Whether `done` came to hold within `limit`. A server `beside` is served meanwhile.
    pub fn wait_until(
        &mut self,
        limit: Duration,
        mut beside: Option<&mut Running>,
        done: impl Fn(&Self) -> bool,
    ) -> io::Result<bool> {
        let started = Instant::now();
        loop {
            interrupt::check().map_err(io::Error::other)?;
            self.pump()?;
            beside.iter_mut().try_for_each(|other| other.pump())?;
            let is_done = done(self);
            if is_done || started.elapsed() >= limit {
                return Ok(is_done);
            }
            let mut awaited = self.awaited();
            awaited.extend(beside.iter().flat_map(|other| other.awaited()));
            wait_for(&mut awaited, POLL_INTERVAL.min(limit))?;
        }
    }

    /// How the command ended, if it did within `limit`.
    pub fn wait(
        &mut self,
        limit: Duration,
        mut beside: Option<&mut Running>,
    ) -> io::Result<Option<ExitStatus>> {
        if self.wait_until(limit, beside.as_deref_mut(), |it| it.family.status().is_some())? {
            self.wait_until(STRAGGLER_GRACE, beside, Self::is_drained)?;
            return Ok(self.family.status());
        }
        Ok(None)
    }

    /// Whether any of its processes is still there.
    pub fn lingers(&mut self) -> io::Result<bool> {
        // One look can miss a daemon between its two forks.
        let is_settled = |it: &Self| it.family.is_gone() || !it.family.heads().is_empty();
        self.wait_until(STRAGGLER_GRACE, None, is_settled)?;
        Ok(!self.family.is_gone())
    }

    /// Sends `signal` to the command and its daemons, then SIGTERM to all that is left, and gives each
    /// step the grace period.
    pub fn stop(&mut self, signal: Signal, grace: Duration) -> io::Result<Stopped> {
        let heads = if self.lingers()? { self.family.heads() } else { Vec::new() };
        heads.iter().for_each(|head| head.signal(signal));
        let statuses =
            |it: &Self| Vec::from_iter(heads.iter().map(|head| it.family.status_of(head.pid)));
        self.wait_until(grace, None, |it| !statuses(it).contains(&None))?;
        self.family.members().iter().for_each(|member| member.signal(Signal::TERM));
        self.wait_until(grace, None, |it| it.family.is_gone() && it.is_drained())?;
        Ok(Stopped {
            failure: statuses(self).into_iter().flatten().find(|status| !status.success()),
            survivors: self.family.members().into_iter().map(|member| member.name).collect(),
        })
    }

    /// Kills what is left.
    pub fn end(self) -> io::Result<()> {
        drop(self.family);
        self.inputs.iter_mut().try_for_each(Input::end_run)
    }

    fn is_drained(&self) -> bool {
        self.stdout.is_drained() && self.stderr.is_drained()
    }

    fn awaited(&self) -> Vec<PollFd<'_>> {
        let own = [self.family.awaited(), self.stdout.awaited(), self.stderr.awaited()];
        own.into_iter().chain(self.inputs.iter().map(Input::awaited)).flatten().collect()
    }

    fn pump(&mut self) -> io::Result<()> {
        self.family.pump()?;
        self.stdout.pump()?;
        self.stderr.pump()?;
        self.inputs.iter_mut().try_for_each(Input::pump)
    }
}
