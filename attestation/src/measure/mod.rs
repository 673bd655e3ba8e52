//! The launch measurement that a guest will have under QEMU with `kernel-hashes=on`.

mod firmware;
mod hashes;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use sev::measurement::snp::{SnpMeasurementArgs, snp_calc_launch_digest};
use sev::measurement::vcpu_types::CpuType;
use sev::measurement::vmsa::{GuestFeatures, VMMType};
use tempfile::NamedTempFile;

pub use self::hashes::HashTable;

/// The feature that every SNP guest has.
pub const SNP_ACTIVE: u64 = 1;
/// KVM's limit.
const MOST_VCPUS: u32 = 4096;
const MOST_FIRMWARE_BYTES: u64 = 64 << 20;
/// The boot protocol gives sizes in 32 bits.
const MOST_BOOT_FILE_BYTES: u64 = u32::MAX as u64;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("cannot make a temporary copy of {path}: {cause}")]
    Copy { path: PathBuf, cause: io::Error },
    #[error("{0} is too large to boot from")]
    TooLarge(PathBuf),
    #[error("{path} is not OVMF's AmdSev build: {flaw}")]
    Firmware { path: PathBuf, flaw: firmware::Flaw },
    #[error("a guest has 1 to {MOST_VCPUS} vCPUs")]
    Vcpus,
    #[error(
        "no vCPU type is called {0:?}; some are EPYC-v4, EPYC-Milan, EPYC-Genoa and EPYC-Turin"
    )]
    VcpuType(String),
    #[error("the guest features {0:#x} lack bit 0, which every SNP guest has")]
    Features(u64),
    #[error("the kernel command line starts or ends with white space, or holds a NUL; remove it")]
    CommandLine,
    #[error("cannot compute the measurement: {0}")]
    Digest(String),
}

/// All that the measurement depends on.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    pub ovmf: &'a Path,
    pub kernel: &'a Path,
    pub initrd: Option<&'a Path>,
    pub command_line: &'a str,
    pub vcpus: u32,
    /// QEMU's name for it.
    pub vcpu_type: &'a str,
    pub guest_features: u64,
}

pub fn measure(launch: &Launch) -> Result<[u8; 48], Error> {
    let Launch { command_line, vcpus, guest_features, .. } = *launch;
    if !(1..=MOST_VCPUS).contains(&vcpus) {
        return Err(Error::Vcpus);
    }
    if guest_features & SNP_ACTIVE == 0 {
        return Err(Error::Features(guest_features));
    }
    // QEMU hashes the line as it is and `sev` trims it, so the answer would be wrong.
    if command_line.trim() != command_line || command_line.contains('\0') {
        return Err(Error::CommandLine);
    }
    let vcpu_type = vcpu_type(launch.vcpu_type)?;

    let ovmf = checked_firmware(launch.ovmf)?.1;
    let boot_file = |path| snapshot(path, MOST_BOOT_FILE_BYTES).map(|(_, copy)| copy);
    let (kernel, initrd) = (boot_file(launch.kernel)?, launch.initrd.map(boot_file).transpose()?);

    let digest = snp_calc_launch_digest(SnpMeasurementArgs {
        vcpus,
        vcpu_type,
        ovmf_file: ovmf.path().into(),
        guest_features: GuestFeatures(guest_features),
        kernel_file: Some(kernel.path().into()),
        initrd_file: initrd.as_ref().map(|copy| copy.path().into()),
        append: Some(command_line),
        ovmf_hash_str: None,
        vmm_type: Some(VMMType::QEMU),
    });
    let digest = digest.map_err(|cause| Error::Digest(cause.to_string()))?;
    crate::encoding::hex_array(&digest.get_hex_ld()).map_err(|it| Error::Digest(it.to_string()))
}

/// Refuses a type whose measurement cannot be computed.
pub fn check_vcpu_type(name: &str) -> Result<(), Error> {
    vcpu_type(name).map(drop)
}

/// Only the family, model and stepping are measured, and all versions of these models share them.
fn vcpu_type(name: &str) -> Result<CpuType, Error> {
    let is_versioned = |(model, version): &(&str, &str)| {
        ["EPYC-Milan", "EPYC-Genoa", "EPYC-Turin"].contains(model) && version.parse::<u8>().is_ok()
    };
    let model = name.rsplit_once("-v").filter(is_versioned).map_or(name, |(model, _)| model);
    CpuType::try_from(model).map_err(|_| Error::VcpuType(name.into()))
}

/// The SHA-256 of firmware that has the tables of OVMF's AmdSev build. Having them does not mean
/// that it checks what it boots: only the hash can tell that.
pub fn firmware_sha256(path: &Path) -> Result<[u8; 32], Error> {
    Ok(openssl::sha::sha256(&checked_firmware(path)?.0))
}

fn checked_firmware(path: &Path) -> Result<(Vec<u8>, NamedTempFile), Error> {
    let (bytes, copy) = snapshot(path, MOST_FIRMWARE_BYTES)?;
    hashes_address(&bytes, path)?;
    Ok((bytes, copy))
}

fn hashes_address(firmware: &[u8], path: &Path) -> Result<usize, Error> {
    firmware::check(firmware).map_err(|flaw| Error::Firmware { path: path.into(), flaw })
}

fn read(path: &Path, most_bytes: u64) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(most_bytes + 1).read_to_end(&mut bytes)))
        .map_err(|cause| Error::Unreadable { path: path.into(), cause })?;
    if bytes.len() as u64 > most_bytes {
        return Err(Error::TooLarge(path.into()));
    }
    Ok(bytes)
}

/// `sev` takes paths, reads without a limit and does not say which file failed. It gets a copy of
/// the bytes that were checked.
fn snapshot(path: &Path, most_bytes: u64) -> Result<(Vec<u8>, NamedTempFile), Error> {
    let bytes = read(path, most_bytes)?;
    let copy = NamedTempFile::new().and_then(|mut copy| copy.write_all(&bytes).map(|()| copy));
    Ok((bytes, copy.map_err(|cause| Error::Copy { path: path.into(), cause })?))
}
