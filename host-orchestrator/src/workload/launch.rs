//! Boots a staging guest and loads a container's files into it.

use std::path::Path;
use std::time::Duration;

use cfx_attestation::verify::launch_policy;
use cfx_formats::agent::{MountedFile, Request};
use cfx_formats::workload::Workload;

use super::Error;
use super::container::Container;
use super::file::{Mount, Stage, WorkloadFile};
use crate::guest::{self, Agent, BootFiles};
use crate::hosts::{
    EARLY_CONSOLE, Guest, Host, HostOptions, Machine, Mode, Network, memory_mib_for,
};

const USUAL_MEMORY_MIB: u32 = 1024;

/// The analyzer's code cache and journal. Its taint also doubles the workload's own memory.
const ANALYZER_MEMORY_MIB: u64 = 1024;

/// Twice as long as a nightly job may take.
const LEASE: Duration = Duration::from_secs(46 * 3600);

pub struct Launcher<'a> {
    pub workload: &'a WorkloadFile,
    pub host: Host,
    pub mode: Mode,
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
        options: &HostOptions,
        scratch: &Path,
    ) -> Result<Self, Error> {
        let (mounts, kernel) = (workload.mounts(Stage::Staging)?, workload.kernel()?);
        // Better to hear of an unfit host before the kernel is built than after.
        let (host, mode) = options.choose_for_staging(workload)?;
        let files = BootFiles::prepare(kernel, scratch)?;
        Ok(Self { workload, host, mode, mounts, files })
    }

    /// `folder` is that of [`Host::launch`].
    pub fn boot(&self, container: &Container, folder: &Path) -> Result<Loaded, Error> {
        let settings = &self.workload.settings;
        let has_egress = !settings.firewall(Stage::Staging).egress.is_empty();
        let machine = Machine {
            name: "staging",
            files: &self.files,
            memory_mib: self.memory_mib(container),
            cpus: settings.guest.cpus.map_or(1, u16::from),
            ports: &Vec::from_iter(settings.ports.iter().map(|port| port.asked(Stage::Staging))),
            network: Network::Slirp { has_egress },
            host_data: [0; 32],
            disk_mib: None,
            storage: &[],
            extra_command_line: EARLY_CONSOLE.into(),
            policy: launch_policy(&settings.attestation),
            mode: self.mode.clone(),
        };
        let guest = self.host.launch(&machine, folder)?;
        guest.lease(LEASE)?;
        let mut agent = guest::greet(guest.handle(), settings.timeouts.boot.duration())?;
        self.load(container, &mut agent)
            .map_err(|error| guest::with_console(guest.handle(), error))?;
        Ok(Loaded { guest, agent })
    }

    fn memory_mib(&self, container: &Container) -> u64 {
        let mounted: u64 = self.mounts.iter().map(|mount| mount.contents.len() as u64).sum();
        let files = (container.image.tree.footprint() + mounted).div_ceil(1 << 20);
        let settings = &self.workload.settings;
        memory_mib_for(files + 2 * working_memory_mib(settings) + ANALYZER_MEMORY_MIB)
    }

    fn load(&self, container: &Container, agent: &mut Agent) -> Result<(), guest::Error> {
        agent.order(&Request::LoadRoot, |out| container.image.tree.write_archive(out))?;
        let settings = &self.workload.settings;
        agent.order(&Request::OpenNetwork(settings.firewall(Stage::Staging)), |_| Ok(()))?;
        for path in container.volumes(settings) {
            agent.order(&Request::AddVolume { path, owner: container.user.clone() }, |_| Ok(()))?;
        }
        self.mounts.iter().try_for_each(|Mount { path, mode, contents }| {
            let file =
                MountedFile { path: path.clone(), owner: container.user.clone(), mode: *mode };
            agent.order(&Request::LoadFile(file), |out| out.write_all(contents))
        })
    }
}

impl Loaded {
    /// Adds the end of the console to a failure of the guest.
    pub fn with_console(&self, error: Error) -> Error {
        match error {
            Error::Guest(error) => guest::with_console(self.guest.handle(), error).into(),
            other => other,
        }
    }
}

/// A production guest's, whose image is on a disk.
pub fn memory_mib(workload: &Workload) -> u64 {
    memory_mib_for(working_memory_mib(workload))
}

fn working_memory_mib(workload: &Workload) -> u64 {
    workload.guest.memory_mib.map_or(USUAL_MEMORY_MIB, u32::from).into()
}
