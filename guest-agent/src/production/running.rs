//! The release that runs: its container, its health, and its restarts.

use std::fs::File;
use std::io::{self, Read};
use std::time::{Duration, Instant};

use cfx_formats::agent::{MountedFile, Slot, Stream};
use cfx_formats::checks::{self, ending};
use cfx_formats::deployment::Manifest;
use cfx_formats::drift::Drift;
use cfx_formats::enrollment::Health;
use cfx_formats::listeners::Listeners;
use cfx_formats::production::Condition;
use rustix::process::Signal;

use super::disk::MountedDisk;
use crate::container::Container;
use crate::files::{self, Loaded};

pub const SUPERVISION_INTERVAL: Duration = Duration::from_secs(2);
const CHECK_PATIENCE: Duration = Duration::from_secs(20);
/// How long a server that was ready may fail its checks before it is restarted.
const UNHEALTHY_PATIENCE: Duration = Duration::from_secs(60);
/// The wait before a restart doubles from 1 s this many times.
const MOST_DOUBLINGS: u32 = 6;

const DRIFT_LOG: &str = ".cfx/store/drift.log";
const LARGEST_DRIFT_LOG: u64 = 16 << 20;

/// A release whose signature has been checked, with its files.
pub struct Staged {
    pub id: String,
    manifest: Manifest,
    files: Vec<Loaded>,
    pub disk: MountedDisk,
}

impl Staged {
    pub fn new(id: String, manifest: Manifest, disk: MountedDisk) -> Self {
        Self { id, manifest, files: Vec::new(), disk }
    }

    pub fn load_file(&mut self, file: &MountedFile, contents: impl Read) -> io::Result<()> {
        self.files.push(files::load_file(file, contents)?);
        Ok(())
    }
}

enum Phase {
    /// With the time at which it was started.
    Starting(Instant),
    /// With the time at which its checks last held.
    Serving(Instant),
    /// With the time at which to start it again.
    Failed(Instant),
}

pub struct Running {
    // Declared first, so that it is gone before the disk under it.
    container: Container,
    pub staged: Staged,
    phase: Phase,
    restarts: u32,
    last_failure: Option<String>,
}

impl Running {
    pub fn start(staged: Staged) -> io::Result<Self> {
        let mut container = Container::create(staged.disk.folder(), &staged.files)?;
        container.spawn(Slot::Main, &staged.manifest.main, Vec::new())?;
        Ok(Self {
            container,
            staged,
            phase: Phase::Starting(Instant::now()),
            restarts: 0,
            last_failure: None,
        })
    }

    /// Returns the names of the processes that had to be killed.
    pub fn stop(&mut self) -> io::Result<Vec<String>> {
        let Manifest { stop_signal, stop_seconds, .. } = self.staged.manifest;
        let signal = Signal::from_named_raw(stop_signal).unwrap_or(Signal::TERM);
        self.container.stop(signal, Duration::from_secs(stop_seconds.into()))
    }

    pub fn supervise(&mut self) {
        // An error here comes up again when the operator asks.
        let _ = self.examine();
    }

    pub fn describe(&mut self, condition: &mut Condition) {
        (condition.health, condition.detail) =
            self.examine().unwrap_or_else(|error| (Health::Unhealthy, Some(error.to_string())));
        (condition.restarts, condition.last_failure) = (self.restarts, self.last_failure.clone());
    }

    pub fn output(&mut self, stream: Stream, from: u64) -> io::Result<(Vec<u8>, u64)> {
        self.container.process(Slot::Main)?.output(stream).since(from)
    }

    pub fn drift(&self) -> io::Result<Drift> {
        let mut log = Vec::new();
        File::from(self.container.open(DRIFT_LOG)?)
            .take(LARGEST_DRIFT_LOG)
            .read_to_end(&mut log)?;
        Drift::parse(&log).map_err(io::Error::other)
    }

    /// Judges the workload's health, and acts on it.
    fn examine(&mut self) -> io::Result<(Health, Option<String>)> {
        if self.staged.disk.is_corrupt()? {
            // A program must not go on after a read that the host has made fail.
            self.container.kill_all()?;
            let detail = "the host has changed a block of its disk, so the workload was stopped";
            return Ok((Health::Unhealthy, Some(detail.into())));
        }
        if let Phase::Failed(restart) = self.phase {
            if Instant::now() < restart {
                return Ok((Health::Unhealthy, self.last_failure.clone()));
            }
            self.container.spawn(Slot::Main, &self.staged.manifest.main, Vec::new())?;
            (self.phase, self.restarts) =
                (Phase::Starting(Instant::now()), self.restarts.saturating_add(1));
        }
        let is_job = self.staged.manifest.checks.is_empty();
        let unmet = match self.container.process(Slot::Main)?.wait(Duration::ZERO)? {
            Some(outcome) if is_job && outcome.status == 0 => return Ok((Health::Completed, None)),
            Some(outcome) => {
                return self.fail(format!("the workload ended with {}", ending(outcome.status)));
            }
            None if is_job => return Ok((Health::Starting, Some("the job is running".into()))),
            None => self.first_unmet()?,
        };
        let ready_seconds = self.staged.manifest.ready_seconds;
        match (unmet, &self.phase) {
            (None, _) => {
                self.phase = Phase::Serving(Instant::now());
                Ok((Health::Healthy, None))
            }
            (Some(unmet), Phase::Serving(well)) if well.elapsed() > UNHEALTHY_PATIENCE => {
                self.fail(unmet)
            }
            (Some(unmet), Phase::Starting(start))
                if start.elapsed().as_secs() > ready_seconds.into() =>
            {
                self.fail(format!(
                    "it was not ready within {ready_seconds} s (timeouts.ready): {unmet}"
                ))
            }
            (unmet, Phase::Serving(_)) => Ok((Health::Unhealthy, unmet)),
            (unmet, _) => Ok((Health::Starting, unmet)),
        }
    }

    fn first_unmet(&mut self) -> io::Result<Option<String>> {
        checks::first_unmet(&self.staged.manifest.checks, &Listeners::now()?, |process| {
            self.container.spawn(Slot::Helper, process, Vec::new())?;
            Ok(self.container.process(Slot::Helper)?.wait(CHECK_PATIENCE)?.map(|it| it.status))
        })
    }

    fn fail(&mut self, reason: String) -> io::Result<(Health, Option<String>)> {
        self.container.kill_all()?;
        let wait = Duration::from_secs(1 << self.restarts.min(MOST_DOUBLINGS));
        (self.phase, self.last_failure) = (Phase::Failed(Instant::now() + wait), Some(reason));
        Ok((Health::Unhealthy, self.last_failure.clone()))
    }
}
