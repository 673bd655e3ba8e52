//! Gets attestation reports from the secure processor, or from its stand-in.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use cfx_formats::production::report_layout::{
    REPORT_BYTES, REPORT_DATA, SCALAR_BYTES, SIGNED_BYTES,
};
use cfx_formats::production::{SIMULATED_CHIP, SimulatedChip};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P384_SHA384_FIXED_SIGNING, EcdsaKeyPair};

use crate::boot::mount_new;

const CONFIGFS: &str = "/sys/kernel/config";
const TSM_REQUEST: &str = "/sys/kernel/config/tsm/report/cfx";
const DEVICE: &str = "/dev/sev-guest";

/// `_IOWR('S', 0, struct snp_guest_request_ioctl)`
const SNP_GET_REPORT: libc::Ioctl = 0xc020_5300;
/// A response starts with a status and a size, padded to this length.
const RESPONSE_HEADER: usize = 32;

pub enum Processor {
    Tsm,
    Device(File),
    Simulated(SimulatedChip),
}

impl Processor {
    /// The stand-in's file is part of the initramfs, so no host can add it to a measured guest.
    pub fn find() -> io::Result<Self> {
        if let Ok(json) = fs::read(Path::new("/").join(SIMULATED_CHIP)) {
            return Ok(Self::Simulated(serde_json::from_slice(&json)?));
        }
        let tsm = mount_new("configfs", CONFIGFS, c"").and_then(|()| fs::create_dir(TSM_REQUEST));
        tsm.map(|()| Self::Tsm).or_else(|_| File::open(DEVICE).map(Self::Device))
    }

    /// Returns a report for privilege level 0, and the host's table of certificates.
    pub fn report(&self, data: &[u8; 64]) -> io::Result<(Vec<u8>, Vec<u8>)> {
        match self {
            Self::Tsm => {
                let request = Path::new(TSM_REQUEST);
                fs::write(request.join("inblob"), data)?;
                let report = fs::read(request.join("outblob"))?;
                Ok((report, fs::read(request.join("auxblob")).unwrap_or_default()))
            }
            Self::Device(device) => Ok((ask_device(device, data)?, Vec::new())),
            Self::Simulated(chip) => {
                let report = simulate(chip, data);
                let report =
                    report.ok_or_else(|| io::Error::other("the simulated chip is broken"))?;
                Ok((report, chip.certificate_table.clone()))
            }
        }
    }
}

fn ask_device(device: &File, data: &[u8; 64]) -> io::Result<Vec<u8>> {
    let (mut request, mut response) = ([0u8; 96], [0u8; 4000]);
    request[..data.len()].copy_from_slice(data);
    // The message's version, the two buffers, and room for the firmware's error.
    let mut call = [1, request.as_ptr() as u64, response.as_mut_ptr() as u64, 0];
    // SAFETY: the three buffers have the sizes that the kernel's `sev-guest.h` gives them, and outlive
    // the call.
    if unsafe { libc::ioctl(device.as_raw_fd(), SNP_GET_REPORT, call.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    match response {
        [0, 0, 0, 0, ..] => Ok(response[RESPONSE_HEADER..][..REPORT_BYTES].into()),
        [status, ..] => Err(io::Error::other(format!("the firmware refuses with {status:#x}"))),
    }
}

fn simulate(chip: &SimulatedChip, data: &[u8; 64]) -> Option<Vec<u8>> {
    let random = SystemRandom::new();
    let key =
        EcdsaKeyPair::from_pkcs8(&ECDSA_P384_SHA384_FIXED_SIGNING, &chip.key, &random).ok()?;
    let mut report = chip.report.get(..SIGNED_BYTES)?.to_vec();
    report[REPORT_DATA].copy_from_slice(data);
    let signature = key.sign(&random, &report).ok()?;
    for scalar in signature.as_ref().chunks(signature.as_ref().len() / 2) {
        let end = report.len() + SCALAR_BYTES;
        report.extend(scalar.iter().rev());
        report.resize(end, 0);
    }
    report.resize(REPORT_BYTES, 0);
    Some(report)
}
