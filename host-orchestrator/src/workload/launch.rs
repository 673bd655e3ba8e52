//! Boots a guest and loads a container's files into it. Staging and production do it alike.

use std::path::Path;

use cfx_formats::agent::{MountedFile, Request};
use cfx_formats::enrollment::PublishedPort;
use cfx_formats::kernel::RegisterProtection;
use cfx_formats::workload::Port;

use super::Error;
use super::container::Container;
use super::file::{Mount, Stage, WorkloadFile};
use crate::guest::{self, Agent, BootFiles};
use crate::hosts::{Guest, Host, HostOptions, Machine, Mode};

const USUAL_MEMORY_MIB: u32 = 1024;
const KERNEL_MEMORY_MIB: u64 = 128;

/// The analyzer's code cache and journal. Its taint also doubles the workload's own memory.
const ANALYZER_MEMORY_MIB: u64 = 1024;

pub struct Launcher<'a> {
    pub workload: &'a WorkloadFile,
    pub host: Host,
    pub mode: Mode,
    stage: Stage,
    mounts: Vec<Mount>,
    files: BootFiles,
}

/// A guest that holds a container's files, and does not run it yet.
pub struct Loaded {
    pub guest: Guest,
    pub agent: Agent,
}

impl<'a> Launcher<'a> {
    /// `scratch` is an absolute path that need not exist yet.
    pub fn new(
        workload: &'a WorkloadFile,
        stage: Stage,
        options: &HostOptions,
        scratch: &Path,
    ) -> Result<Self, Error> {
        let (mounts, kernel) = (workload.mounts(stage)?, workload.kernel()?);
        // Better to hear of an unfit host before the kernel is built than after.
        let (host, mode) = options.choose(workload)?;
        let files = BootFiles::prepare(kernel, scratch)?;
        Ok(Self { workload, host, mode, stage, mounts, files })
    }

    /// `folder` is that of [`Host::launch`].
    pub fn boot(&self, name: &str, container: &Container, folder: &Path) -> Result<Loaded, Error> {
        let settings = &self.workload.settings;
        let machine = Machine {
            name,
            files: &self.files,
            memory_mib: self.memory_mib(container),
            cpus: settings.guest.cpus.map_or(1, u16::from),
            ports: &Vec::from_iter(settings.ports.iter().map(|port| self.asked(port))),
            host_data: [0; 32],
            disk_mib: None,
            extra_command_line: String::new(),
            mode: self.mode.clone(),
        };
        let guest = self.host.launch(&machine, folder)?;
        let mut agent = guest::greet(guest.handle(), settings.timeouts.boot.duration())?;
        self.load(container, &mut agent).map_err(|error| guest::explain(guest.handle(), error))?;
        Ok(Loaded { guest, agent })
    }

    /// Staging leaves production's ports free, since both may run on one host.
    fn asked(&self, port: &Port) -> PublishedPort {
        let host = port.host.filter(|_| self.stage == Stage::Production).map_or(0, u16::from);
        PublishedPort { guest: port.guest.get(), host }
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
    pub fn explain(&self, error: Error) -> Error {
        match error {
            Error::Guest(error) => guest::explain(self.guest.handle(), error).into(),
            other => other,
        }
    }
}
