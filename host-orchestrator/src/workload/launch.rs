//! Boots a guest and loads a container's files into it. Staging and production do it alike.

use std::path::Path;
use std::process::Stdio;

use cfx_formats::agent::{MountedFile, Request};
use cfx_formats::enrollment::PublishedPort;
use cfx_formats::kernel::RegisterProtection;

use super::Error;
use super::container::Container;
use super::file::{Mount, Stage, WorkloadFile};
use crate::guest::{self, Agent, BootFiles, Guest, Machine};

const USUAL_MEMORY_MIB: u32 = 1024;
const KERNEL_MEMORY_MIB: u64 = 128;

/// The analyzer's code cache and journal. Its taint also doubles the workload's own memory.
const ANALYZER_MEMORY_MIB: u64 = 1024;

pub struct Launcher<'a> {
    pub workload: &'a WorkloadFile,
    stage: Stage,
    mounts: Vec<Mount>,
    files: BootFiles,
}

/// A guest that holds a container's files, and does not run it yet.
pub struct Loaded {
    pub guest: Guest,
    pub agent: Agent,
    pub ports: Vec<PublishedPort>,
}

impl<'a> Launcher<'a> {
    /// `scratch` is an absolute path that need not exist yet.
    pub fn new(workload: &'a WorkloadFile, stage: Stage, scratch: &Path) -> Result<Self, Error> {
        let mounts = workload.mounts(stage)?;
        let files = BootFiles::prepare(workload.kernel()?, scratch)?;
        Ok(Self { workload, stage, mounts, files })
    }

    /// `folder` and `held` are those of [`Guest::boot`].
    pub fn boot(&self, container: &Container, folder: &Path, held: Stdio) -> Result<Loaded, Error> {
        let settings = &self.workload.settings;
        let ports = guest::publish(&settings.ports, self.stage == Stage::Production)?;
        let machine = Machine {
            files: &self.files,
            memory_mib: self.memory_mib(container),
            cpus: settings.guest.cpus.map_or(1, u16::from),
            ports: &ports,
            boot_timeout: settings.timeouts.boot.duration(),
        };
        let (mut guest, mut agent) = Guest::boot(&machine, folder, held)?;
        self.load(container, &mut agent).map_err(|error| guest.explain(error))?;
        Ok(Loaded { guest, agent, ports })
    }

    fn memory_mib(&self, container: &Container) -> u64 {
        let asked = self.workload.settings.guest.memory_mib;
        let working = u64::from(asked.map_or(USUAL_MEMORY_MIB, u32::from));
        let mounted: u64 = self.mounts.iter().map(|mount| mount.contents.len() as u64).sum();
        let files = (container.image.tree.footprint() + mounted).div_ceil(1 << 20);
        let analysis = if self.stage == Stage::Staging { working + ANALYZER_MEMORY_MIB } else { 0 };
        KERNEL_MEMORY_MIB + files + working + analysis
    }

    fn load(&self, container: &Container, agent: &mut Agent) -> Result<(), guest::Error> {
        match agent.registers()? {
            RegisterProtection::Active => {}
            // Staging has only throwaway secrets.
            _ if self.stage == Stage::Staging => {}
            lacking => return Err(guest::Error::Unprotected(lacking)),
        }
        agent.order(&Request::LoadRoot, |out| container.image.tree.write_archive(out))?;
        self.mounts.iter().try_for_each(|Mount { path, mode, contents }| {
            let file =
                MountedFile { path: path.clone(), owner: container.user.clone(), mode: *mode };
            agent.order(&Request::LoadFile(file), |out| out.write_all(contents))
        })
    }
}

impl Loaded {
    /// Adds the end of the console to a failure of the guest.
    pub fn explain(&mut self, error: Error) -> Error {
        match error {
            Error::Guest(error) => self.guest.explain(error).into(),
            other => other,
        }
    }
}
