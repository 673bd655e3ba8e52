//! Where a workload's guests run, and whether they are real. None is emulated unless someone asks.

use std::env;
use std::path::{Path, PathBuf};

use cfx_attestation::measure;
use clap::Args;

use super::{Error, Host, Mode};
use crate::system::environment;
use crate::workload::file::WorkloadFile;

/// The first processor with SEV-SNP, so every host can offer it.
const USUAL_VCPU_TYPE: &str = "EPYC-Milan";

/// Debian's place, and Fedora's.
const USUAL_FIRMWARE: [&str; 2] =
    ["/usr/share/ovmf/OVMF.amdsev.fd", "/usr/share/edk2/ovmf/OVMF.amdsev.fd"];

pub const FIRMWARE_REMEDY: &str = "build edk2's OvmfPkg/AmdSev/AmdSevX64.dsc, or take it from a \
    distribution newer than Debian 12, and name it in guest.firmware or CFX_FIRMWARE";

#[derive(Clone, Debug, Default, PartialEq, Eq, Args)]
pub struct HostOptions {
    /// Run guests through libvirt, such as qemu+ssh://HOST/system [default: QEMU on this machine]
    #[arg(long, value_name = "LIBVIRT_URI")]
    pub connect: Option<String>,
    /// Emulate guests, without SEV-SNP; also CFX_SIMULATE=1, or guest.simulate in the workload
    #[arg(long)]
    pub simulate: bool,
}

impl HostOptions {
    /// A host, and a mode that it can launch.
    pub fn choose(&self, workload: &WorkloadFile) -> Result<(Host, Mode), Error> {
        let settings = &workload.settings.guest;
        let host = Host::open(self.connect.as_deref())?;
        let simulated = environment_asks_to_simulate()? || self.simulate || settings.simulate;
        host.check(simulated)?;
        if simulated {
            return Ok((host, Mode::Simulated));
        }
        let named = settings.firmware.as_ref().map(|path| workload.locate(path));
        let firmware =
            usable_firmware(named).map_err(|cause| Error::UnusableFirmware(cause.into()))?;
        let vcpu_type = settings.vcpu_type.as_deref().unwrap_or(USUAL_VCPU_TYPE).into();
        Ok((host, Mode::Snp { firmware, vcpu_type }))
    }
}

fn environment_asks_to_simulate() -> Result<bool, Error> {
    match &*env::var_os("CFX_SIMULATE").unwrap_or_default().to_string_lossy() {
        "1" => Ok(true),
        "" | "0" => Ok(false),
        other => Err(Error::SimulateVariable(other.into())),
    }
}

/// The firmware that is `named`, or in `CFX_FIRMWARE`, or installed. Any other build than AmdSev would
/// boot a kernel that the measurement does not cover, or hang.
pub fn usable_firmware(named: Option<PathBuf>) -> Result<PathBuf, Error> {
    let path = named
        .or_else(|| environment::variable("CFX_FIRMWARE").map(PathBuf::from))
        .or_else(|| USUAL_FIRMWARE.iter().map(Path::new).find(|it| it.exists()).map(Into::into))
        .ok_or(Error::NoFirmware)?;
    measure::check_firmware(&path)?;
    std::path::absolute(&path).map_err(Error::at(&path))
}
