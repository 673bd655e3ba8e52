//! Where a workload's guests run, and whether they are real. None is emulated unless someone asks.

use std::env;
use std::path::PathBuf;

use cfx_attestation::encoding::hex_array;
use cfx_attestation::measure;
use cfx_formats::workload::Workload;
use clap::Args;

use super::machine::MOST_CPUS;
use super::{Error, Host, Mode, USUAL_VCPU_TYPE, named_firmware};
use crate::guest::Build;
use crate::workload::file::WorkloadFile;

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
    /// A host for production guests, and a mode that it can launch.
    pub fn choose(&self, workload: &WorkloadFile) -> Result<(Host, Mode), Error> {
        let (host, simulated) = self.open(&workload.settings)?;
        let is_trusted = workload.settings.attestation.trust_local_host;
        if !simulated && host.is_this_machine() && !is_trusted {
            return Err(Error::KeysOnHost(host.name().into()));
        }
        Ok((host, mode(workload, simulated)?))
    }

    /// Staging needs no key and no production file, so its guests may run on this machine.
    pub fn choose_for_staging(&self, workload: &WorkloadFile) -> Result<(Host, Mode), Error> {
        let (host, simulated) = self.open(&workload.settings)?;
        Ok((host, mode(workload, simulated)?))
    }

    /// Also says whether guests are to be simulated.
    fn open(&self, settings: &Workload) -> Result<(Host, bool), Error> {
        if let Some(cpus) = settings.guest.cpus.filter(|cpus| cpus.get() > MOST_CPUS) {
            return Err(Error::Cpus(cpus.get()));
        }
        let vcpu_type = settings.guest.vcpu_type.as_deref();
        vcpu_type.map_or(Ok(()), measure::check_vcpu_type).map_err(Error::VcpuType)?;
        let host = Host::open(self.connect.as_deref())?;
        let simulated = asks_to_simulate(self.simulate || settings.guest.simulate)?;
        host.check(simulated)?;
        Ok((host, simulated))
    }

    /// For a guest that belongs to no workload. It boots through firmware even if it is simulated.
    pub fn choose_for_probe(
        &self,
        firmware: Option<PathBuf>,
        vcpu_type: &str,
    ) -> Result<(Host, Mode), Error> {
        measure::check_vcpu_type(vcpu_type)?;
        let (host, simulated) =
            (Host::open(self.connect.as_deref())?, asks_to_simulate(self.simulate)?);
        host.check(simulated)?;
        let firmware = usable_firmware(firmware, None)?.map_or_else(own_firmware, Ok)?;
        let mode = match simulated {
            true => Mode::Simulated { firmware: Some(firmware) },
            false => Mode::Snp { firmware, vcpu_type: vcpu_type.into() },
        };
        Ok((host, mode))
    }
}

/// For a guest on any host.
pub fn mode(workload: &WorkloadFile, simulated: bool) -> Result<Mode, Error> {
    let Workload { guest, attestation, .. } = &workload.settings;
    let named = guest.firmware.as_ref().map(|path| workload.locate(path));
    let also_accepted = attestation.firmware_sha256.as_deref().and_then(|it| hex_array(it).ok());
    let firmware = usable_firmware(named, also_accepted)?;
    if simulated {
        return Ok(Mode::Simulated { firmware });
    }
    let vcpu_type = guest.vcpu_type.as_deref().unwrap_or(USUAL_VCPU_TYPE).into();
    Ok(Mode::Snp { firmware: firmware.map_or_else(own_firmware, Ok)?, vcpu_type })
}

fn usable_firmware(
    named: Option<PathBuf>,
    also_accepted: Option<[u8; 32]>,
) -> Result<Option<PathBuf>, Error> {
    named_firmware(named, also_accepted).map_err(|cause| Error::UnusableFirmware(cause.into()))
}

fn own_firmware() -> Result<PathBuf, Error> {
    Build::Firmware.obtain().map_err(|cause| Error::Build(cause.into()))
}

/// Whether `asked`, or else the environment, wants emulated guests.
pub fn asks_to_simulate(asked: bool) -> Result<bool, Error> {
    match &*env::var_os("CFX_SIMULATE").unwrap_or_default().to_string_lossy() {
        "1" => Ok(true),
        "" | "0" => Ok(asked),
        other => Err(Error::SimulateVariable(other.into())),
    }
}
