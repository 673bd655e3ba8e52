//! Launches a production guest for a revision, and knows ahead what it will measure as.

use std::fs;
use std::path::{Path, PathBuf};

use cfx_attestation::measure::{self, SNP_ACTIVE};
use cfx_attestation::report::POLICY_USUAL;
use cfx_attestation::verify::launch_policy;
use cfx_channel::binding;
use cfx_formats::enrollment::PublishedPort;
use cfx_formats::production::BOOT_OPTION;
use cfx_formats::workload::AttestationDemands;
use serde::{Deserialize, Serialize};

use super::revision::{INITRAMFS, Revision};
use super::simulator::{self, Simulator};
use super::{Error, Fleet};
use crate::guest::BootFiles;
use crate::hosts::{self, Host, Machine, Mode};
use crate::system::janitor::Scratch;
use crate::workload::launch::memory_mib;

/// Sparse. Each half holds one release.
const DISK_MIB: u64 = 64 << 10;

/// How a guest was launched.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub shape: Shape,
    /// The state's copy of the firmware and the type of vCPU, unless it booted without firmware.
    pub platform: Option<(PathBuf, String)>,
    #[serde(with = "hex")]
    pub measurement: [u8; 48],
    pub demands: AttestationDemands,
    #[serde(default = "usual_policy")]
    policy: u64,
}

fn usual_policy() -> u64 {
    POLICY_USUAL
}

/// What a running guest cannot change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    kernel_sha256: String,
    initramfs_sha256: String,
    firmware: Option<PathBuf>,
    vcpu_type: Option<String>,
    pub cpus: u16,
    memory_mib: u64,
    /// As the workload asks for them.
    ports: Vec<PublishedPort>,
}

impl Shape {
    pub fn of(revision: &Revision) -> Self {
        let settings = &revision.workload.settings;
        let asked = |port: &cfx_formats::workload::Port| PublishedPort {
            guest: port.guest.get(),
            host: port.host.map_or(0, u16::from),
        };
        Self {
            kernel_sha256: revision.manifest.kernel_sha256.clone(),
            initramfs_sha256: revision.manifest.initramfs_sha256.clone(),
            firmware: settings.guest.firmware.clone(),
            vcpu_type: settings.guest.vcpu_type.clone(),
            cpus: settings.guest.cpus.map_or(1, u16::from),
            memory_mib: memory_mib(settings),
            ports: settings.ports.iter().map(asked).collect(),
        }
    }
}

impl Launch {
    pub fn expected(fleet: &Fleet, revision: &Revision, mode: &Mode) -> Result<Self, Error> {
        let platform = match mode.platform() {
            Some((firmware, cpu)) => Some((fleet.state.keep_firmware(firmware)?, cpu.to_owned())),
            None => None,
        };
        let (shape, files) = (Shape::of(revision), revision.boot_files()?);
        let measurement = measure(&files, &command_line(), shape.cpus, platform.as_ref())?;
        let demands = revision.workload.settings.attestation.clone();
        Ok(Self { shape, platform, measurement, policy: launch_policy(&demands), demands })
    }

    /// For a guest that has not started yet.
    pub fn demanding(self, demands: AttestationDemands) -> Self {
        Self { policy: launch_policy(&demands), demands, ..self }
    }

    /// Whether the running guest can take `revision`, and meet its present demands.
    pub fn fits(&self, revision: &Revision) -> bool {
        self.shape == Shape::of(revision) && self.policy == launch_policy(&self.demands)
    }

    /// `earlier` has the ports of the guest that this one replaces, which its clients know.
    pub fn start(
        &self,
        fleet: &Fleet,
        name: &str,
        (host, mode): (&Host, &Mode),
        mut files: BootFiles,
        earlier: &[PublishedPort],
    ) -> Result<hosts::Guest, Error> {
        let (host_data, scratch) =
            (binding::host_data(fleet.key.public(), name), Scratch::temporary()?);
        if mode.is_simulated() {
            let chip = Simulator::of(&fleet.state)?.archive(&self.measurement, &host_data)?;
            let (measured, path) = (read(&files.initramfs)?, scratch.path().join(INITRAMFS));
            fs::write(&path, [measured, chip].concat()).map_err(Error::at(&path))?;
            files.initramfs = path;
        }
        let kept = |asked: &PublishedPort| {
            *earlier.iter().find(|it| asked.host == 0 && it.guest == asked.guest).unwrap_or(asked)
        };
        let machine = Machine {
            name,
            files: &files,
            memory_mib: self.shape.memory_mib,
            cpus: self.shape.cpus,
            ports: &Vec::from_iter(self.shape.ports.iter().map(kept)),
            host_data,
            disk_mib: Some(DISK_MIB),
            extra_command_line: BOOT_OPTION.into(),
            policy: self.policy,
            mode: mode.clone(),
        };
        let folder = fleet.state.guest_folder(name);
        fs::create_dir_all(&folder).map_err(Error::at(&folder))?;
        Ok(host.launch(&machine, &folder)?)
    }
}

pub fn command_line() -> String {
    hosts::command_line(BOOT_OPTION)
}

pub fn measure(
    files: &BootFiles,
    command_line: &str,
    cpus: u16,
    platform: Option<&(PathBuf, String)>,
) -> Result<[u8; 48], Error> {
    let Some((firmware, vcpu_type)) = platform else {
        let (kernel, initramfs) = (read(&files.kernel)?, read(&files.initramfs)?);
        return Ok(simulator::measure(&kernel, &initramfs, command_line, cpus));
    };
    Ok(measure::measure(&measure::Launch {
        ovmf: firmware,
        kernel: &files.kernel,
        initrd: Some(&files.initramfs),
        command_line,
        vcpus: cpus.into(),
        vcpu_type,
        guest_features: SNP_ACTIVE,
    })?)
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    fs::read(path).map_err(Error::at(path))
}
