//! The release that runs: its container, its health, and its restarts.

use std::fs::File;
use std::io::{self, Read};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cfx_formats::agent::{MountedFile, Slot, Stream};
use cfx_formats::checks::{self, ending};
use cfx_formats::deployment::{BoundFile, Manifest};
use cfx_formats::drift::Drift;
use cfx_formats::enrollment::Health;
use cfx_formats::listeners::Listeners;
use cfx_formats::production::{Condition, Held};
use rustix::process::Signal;
use sha2::{Digest, Sha256};

use super::disk::MountedDisk;
use super::volume::{Locked, Mounted};
use crate::container::Container;
use crate::context::Context;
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
    pub held: Held,
    pub manifest: Manifest,
    files: Vec<Loaded>,
    pub volumes: Vec<Locked>,
    pub disk: MountedDisk,
}

impl Staged {
    pub fn new(held: Held, manifest: Manifest, disk: MountedDisk) -> Self {
        Self { held, manifest, files: Vec::new(), volumes: Vec::new(), disk }
    }

    pub fn load_file(&mut self, file: &MountedFile, contents: impl Read) -> io::Result<()> {
        let loaded = files::load_file(file, contents)?;
        let is_it = |bound: &&BoundFile| (&bound.path, bound.mode) == (&file.path, file.mode);
        let is_bound = match self.manifest.files.iter().find(is_it).map(|it| &it.sha256) {
            Some(Some(sha256)) => {
                let mut hash = Sha256::new();
                io::copy(&mut File::open(&loaded.0.source)?, &mut hash)?;
                hex::encode(hash.finalize()) == *sha256
            }
            other => other.is_some(),
        };
        if !is_bound {
            return Err(io::Error::other(format!("{} is not the release's", file.path.display())));
        }
        self.files.push(loaded);
        Ok(())
    }

    /// Fails unless it has all that its manifest names.
    pub fn check_whole(&self) -> io::Result<()> {
        let files = self.files.iter().map(|file| &file.0.destination);
        let present = Vec::from_iter(files.chain(self.volumes.iter().map(|it| &it.volume.path)));
        let mut named = self.manifest.files.iter().map(|it| &it.path).chain(&self.manifest.volumes);
        match named.find(|path| !present.contains(path)) {
            Some(path) => Err(io::Error::other(format!("{} has not been sent", path.display()))),
            None => Ok(()),
        }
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
    // Declared first, so that it is gone before the disks under it.
    container: Container,
    volumes: Vec<Mounted>,
    pub staged: Arc<Staged>,
    phase: Phase,
    /// Whether it is a server that has been ready.
    pub has_served: bool,
    is_frozen: bool,
    restarts: u32,
    last_failure: Option<String>,
}

impl Running {
    pub fn start(staged: Arc<Staged>) -> io::Result<Self> {
        let (image, main) = (staged.disk.folder(), &staged.manifest.main);
        let mount = |it: &Locked| {
            it.mount(image, &main.user)
                .cannot(format!("open the volume {}", it.volume.path.display()))
        };
        let volumes = staged.volumes.iter().map(mount).collect::<io::Result<Vec<_>>>()?;
        let files = staged.files.iter().map(|file| file.0.clone());
        let binds = volumes.iter().map(Mounted::bind).chain(files).collect();
        let mut container = Container::create(image, binds)?;
        container.spawn(Slot::Main, main, Vec::new())?;
        Ok(Self {
            container,
            volumes,
            staged,
            phase: Phase::Starting(Instant::now()),
            has_served: false,
            is_frozen: false,
            restarts: 0,
            last_failure: None,
        })
    }

    /// The workload's writes wait until [`Self::thaw`], and it is not judged meanwhile.
    pub fn freeze(&mut self) -> io::Result<()> {
        self.is_frozen = true;
        self.volumes.iter().try_for_each(Mounted::freeze)
    }

    pub fn thaw(&mut self) {
        if mem::take(&mut self.is_frozen) {
            // A volume that stays frozen shows in the workload's health.
            self.volumes.iter().for_each(|volume| drop(volume.thaw()));
            if let Phase::Starting(since) | Phase::Serving(since) = &mut self.phase {
                *since = Instant::now();
            }
        }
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
        condition.running = Some(self.staged.held.clone());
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
        if self.is_frozen {
            return Ok((Health::Starting, Some("its volumes are frozen".into())));
        }
        if let Some(fault) = self.storage_fault()? {
            // A program must not go on after a read that the host has made fail.
            self.container.kill_all()?;
            return Ok((Health::Unhealthy, Some(format!("{fault}, so the workload was stopped"))));
        }
        if let Phase::Failed(restart) = self.phase {
            if Instant::now() < restart {
                return Ok((Health::Unhealthy, self.last_failure.clone()));
            }
            self.restarts = self.restarts.saturating_add(1);
            if let Err(error) = self.restart() {
                return self.fail(error.to_string());
            }
        }
        let is_job = self.staged.manifest.checks.is_empty();
        let unmet = match self.container.process(Slot::Main)?.wait(Duration::ZERO)? {
            Some(outcome) if is_job && outcome.status == 0 => return Ok((Health::Completed, None)),
            Some(outcome) => {
                return self.fail(format!("the workload ended with {}", ending(outcome.status)));
            }
            None if is_job => return Ok((Health::Starting, Some("the job is running".into()))),
            // A check that cannot even be started is not met.
            None => self.first_unmet().unwrap_or_else(|error| Some(error.to_string())),
        };
        let ready_seconds = self.staged.manifest.ready_seconds;
        match (unmet, &self.phase) {
            (None, _) => {
                (self.phase, self.has_served) = (Phase::Serving(Instant::now()), true);
                Ok((Health::Healthy, self.shortage()?))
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

    fn restart(&mut self) -> io::Result<()> {
        if self.container.is_spent()? {
            self.container.renew()?;
        }
        self.container.spawn(Slot::Main, &self.staged.manifest.main, Vec::new())?;
        self.phase = Phase::Starting(Instant::now());
        Ok(())
    }

    fn storage_fault(&mut self) -> io::Result<Option<String>> {
        if self.staged.disk.is_corrupt()? {
            return Ok(Some("the host has changed a block of its disk".into()));
        }
        self.volumes.iter_mut().find_map(|volume| volume.fault().transpose()).transpose()
    }

    fn shortage(&self) -> io::Result<Option<String>> {
        match self.container.shortage()? {
            Some(shortage) => Ok(Some(shortage.into())),
            None => {
                self.volumes.iter().find_map(|volume| volume.shortage().transpose()).transpose()
            }
        }
    }

    fn first_unmet(&mut self) -> io::Result<Option<String>> {
        checks::first_unmet(&self.staged.manifest.checks, &Listeners::now()?, |process| {
            self.container.spawn(Slot::Helper, process, Vec::new())?;
            Ok(self.container.process(Slot::Helper)?.wait(CHECK_PATIENCE)?.map(|it| it.status))
        })
    }

    fn fail(&mut self, mut reason: String) -> io::Result<(Health, Option<String>)> {
        reason.extend(self.shortage()?.map(|shortage| format!(": {shortage}")));
        self.container.kill_all()?;
        let wait = Duration::from_secs(1 << self.restarts.min(MOST_DOUBLINGS));
        (self.phase, self.last_failure) = (Phase::Failed(Instant::now() + wait), Some(reason));
        Ok((Health::Unhealthy, self.last_failure.clone()))
    }
}
