//! Launches a production guest for a revision, and knows ahead what it will measure as.

use std::fs;
use std::path::{Path, PathBuf};

use cfx_attestation::measure::{self, SNP_ACTIVE};
use cfx_attestation::report::POLICY_USUAL;
use cfx_attestation::verify::launch_policy;
use cfx_channel::binding;
use cfx_channel::keys::PublicKey;
use cfx_formats::enrollment::PublishedPort;
use cfx_formats::production::BOOT_OPTION;
use cfx_formats::workload::{AttestationDemands, Stage};
use serde::{Deserialize, Serialize};

use super::revision::{INITRAMFS, Revision};
use super::simulator::{self, Simulator};
use super::state::VolumeRecord;
use super::{Error, Fleet, volumes};
use crate::guest::BootFiles;
use crate::hosts::{self, Host, Link, Machine, Mode, Network, Storage};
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
    /// The key that it obeys. Without one, that is the operator's first.
    pub operator: Option<Operator>,
    /// Unless it has a private network.
    pub link: Option<Link>,
    #[serde(default = "usual_policy")]
    policy: u64,
}

fn usual_policy() -> u64 {
    POLICY_USUAL
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Operator(#[serde(with = "hex")] pub [u8; 32]);

/// What a launch needs of its host. It is gathered while the guest to be replaced still runs.
pub struct Site {
    host: Host,
    mode: Mode,
    network: Network,
    volumes: Vec<VolumeRecord>,
}

impl Site {
    /// For a guest without a firewall of its own: its host lets nothing out.
    pub fn isolate(&mut self) {
        self.network = Network::Slirp { has_egress: false };
    }
}

/// All that a launch takes besides its files.
pub struct Place {
    pub host: Host,
    pub mode: Mode,
    pub network: Network,
    pub ports: Vec<PublishedPort>,
    pub storage: Vec<Storage>,
    pub folder: PathBuf,
    /// For a simulated guest.
    pub simulator: Option<Simulator>,
}

/// What a running guest cannot change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    kernel_sha256: String,
    initramfs_sha256: String,
    pub firmware: Option<PathBuf>,
    vcpu_type: Option<String>,
    pub cpus: u16,
    pub memory_mib: u64,
    /// As the workload asks for them.
    pub ports: Vec<PublishedPort>,
    /// With their sizes in MiB.
    #[serde(default)]
    pub volumes: Vec<(PathBuf, u32)>,
}

impl Shape {
    pub fn of(revision: &Revision) -> Self {
        let settings = &revision.workload.settings;
        Self {
            kernel_sha256: revision.manifest.kernel_sha256.clone(),
            initramfs_sha256: revision.manifest.initramfs_sha256.clone(),
            firmware: settings.guest.firmware.clone(),
            vcpu_type: settings.guest.vcpu_type.clone(),
            cpus: settings.guest.cpus.map_or(1, u16::from),
            memory_mib: memory_mib(settings),
            ports: settings.ports.iter().map(|port| port.asked(Stage::Production)).collect(),
            volumes: revision.volumes(),
        }
    }
}

impl Launch {
    pub fn expected(
        fleet: &Fleet,
        revision: &Revision,
        mode: &Mode,
        link: Option<Link>,
    ) -> Result<Self, Error> {
        let platform = match mode.platform() {
            Some((firmware, cpu)) => Some((fleet.state.keep_firmware(firmware)?, cpu.to_owned())),
            None => None,
        };
        let (shape, files) = (Shape::of(revision), revision.boot_files()?);
        let measurement = measure(&files, &command_line(), shape.cpus, platform.as_ref())?;
        let demands = revision.workload.settings.attestation.clone();
        let operator = Some(Operator(fleet.key().public().0));
        Ok(Self {
            shape,
            platform,
            measurement,
            policy: launch_policy(&demands),
            demands,
            operator,
            link,
        })
    }

    /// For a guest that has not started yet.
    pub fn demanding(self, demands: AttestationDemands) -> Self {
        Self { policy: launch_policy(&demands), demands, ..self }
    }

    /// Whether a guest that was launched so can take a revision of this shape, and meet its present demands.
    pub fn suits(&self, fleet: &Fleet, shape: &Shape) -> bool {
        let key = fleet.keys.find(self.operator.map(|key| key.0));
        self.shape == *shape
            && self.policy == launch_policy(&self.demands)
            && key.is_ok_and(|key| key.public() == fleet.key().public())
    }

    pub fn site(
        &self,
        fleet: &Fleet,
        name: &str,
        (host, mode): (Host, Mode),
    ) -> Result<Site, Error> {
        let network = match &self.link {
            Some(link) => Network::Link(link.clone()),
            None => host.private_network()?,
        };
        let volumes =
            volumes::provide(fleet, (name, mode.is_simulated()), &host, &self.shape.volumes)?;
        Ok(Site { host, mode, network, volumes })
    }

    /// `earlier` has the ports of the guest that this one replaces, which its clients know.
    pub fn start(
        &self,
        fleet: &Fleet,
        name: &str,
        Site { host, mode, network, volumes }: Site,
        files: BootFiles,
        earlier: &[PublishedPort],
    ) -> Result<hosts::Guest, Error> {
        let kept = |asked: &PublishedPort| {
            let is_it =
                |it: &&PublishedPort| (it.guest, it.protocol) == (asked.guest, asked.protocol);
            let host = earlier.iter().find(is_it).filter(|_| asked.host == 0).unwrap_or(asked).host;
            PublishedPort { host, ..*asked }
        };
        let place = Place {
            ports: self.shape.ports.iter().map(kept).collect(),
            storage: volumes::grow(fleet, volumes, &self.shape.volumes)?,
            folder: fleet.state.guest_folder(name),
            simulator: mode.is_simulated().then(|| Simulator::of(&fleet.state)).transpose()?,
            host,
            mode,
            network,
        };
        self.boot(name, place, files)
    }

    /// It needs nothing of the operator's but their public key.
    pub fn boot(
        &self,
        name: &str,
        place: Place,
        mut files: BootFiles,
    ) -> Result<hosts::Guest, Error> {
        let Place { host, mode, network, ports, storage, folder, simulator } = place;
        let operator =
            self.operator.ok_or_else(|| Error::Unfit("the launch names no operator".into()))?;
        let (host_data, scratch) =
            (binding::host_data(PublicKey(operator.0), name), Scratch::temporary()?);
        if let Some(simulator) = simulator {
            let chip = simulator.archive(&self.measurement, &host_data)?;
            append(&mut files, &chip, scratch.path())?;
        }
        let machine = Machine {
            name,
            files: &files,
            memory_mib: self.shape.memory_mib,
            cpus: self.shape.cpus,
            ports: &ports,
            network,
            host_data,
            disk_mib: Some(DISK_MIB),
            storage: &storage,
            extra_command_line: BOOT_OPTION.into(),
            policy: self.policy,
            mode,
        };
        fs::create_dir_all(&folder).map_err(Error::at(&folder))?;
        Ok(host.launch(&machine, &folder)?)
    }
}

/// Replaces the initramfs with a copy in `folder` that has `archive` at its end.
pub fn append(files: &mut BootFiles, archive: &[u8], folder: &Path) -> Result<(), Error> {
    let (measured, path) = (read(&files.initramfs)?, folder.join(INITRAMFS));
    fs::write(&path, [&measured, archive].concat()).map_err(Error::at(&path))?;
    files.initramfs = path;
    Ok(())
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
