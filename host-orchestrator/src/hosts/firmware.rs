//! Which firmware a guest may boot. A measurement proves only as much as the firmware checks, and every
//! release of OVMF leaves a way around its checks, so firmware is accepted by its hash alone.

use std::path::{Path, PathBuf};

use cfx_attestation::measure;

use super::Error;
use crate::guest::Build;
use crate::system::environment;

/// What `images/build-firmware.sh` gives with Debian's compilers.
const KNOWN_BUILDS: &str = include_str!("../../../firmware/known-builds");

pub const FIRMWARE_REMEDY: &str = "name none, and cfx uses its own; or name the OVMF.fd of `cfxctl \
    firmware build`; or, for a build that you have checked yourself, put its hash in \
    attestation.firmware_sha256";

/// The firmware that is `named`, or else in `CFX_FIRMWARE`, as an absolute path.
pub fn named_firmware(
    named: Option<PathBuf>,
    also_accepted: Option<[u8; 32]>,
) -> Result<Option<PathBuf>, Error> {
    let Some(path) = named.or_else(|| environment::variable("CFX_FIRMWARE").map(PathBuf::from))
    else {
        return Ok(None);
    };
    check_firmware(&path, also_accepted)?;
    std::path::absolute(&path).map(Some).map_err(Error::at(&path))
}

/// Accepts a known build of cfx's firmware, and this machine's own. It builds nothing.
pub fn check_firmware(path: &Path, also_accepted: Option<[u8; 32]>) -> Result<(), Error> {
    let hash = measure::firmware_sha256(path)?;
    let sha256 = hex::encode(hash);
    if also_accepted == Some(hash) || KNOWN_BUILDS.lines().any(|it| it.starts_with(&sha256)) {
        return Ok(());
    }
    match Build::Firmware.if_ready().map_err(|cause| Error::Build(cause.into()))? {
        Some(own) if measure::firmware_sha256(&own)? == hash => Ok(()),
        _ => Err(Error::ForeignFirmware { path: path.into(), sha256 }),
    }
}
