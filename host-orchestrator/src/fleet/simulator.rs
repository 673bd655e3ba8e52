//! Plays the firmware's part for emulated guests: a chip under a development root, and a measurement.

use std::fs;
use std::time::{Duration, SystemTime};

use cfx_attestation::authority::Authority;
use cfx_attestation::collateral::table;
use cfx_attestation::product::{KeyKind, Product};
use cfx_attestation::simulated::{Chip, DevelopmentRoot, Guest, Identity};
use cfx_attestation::x509::{Certificate, Signed, Validity};
use cfx_channel::keys;
use cfx_formats::document::Document;
use cfx_formats::production::{SIMULATED_CHIP, SimulatedChip, report_layout};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha384};

use super::Error;
use super::state::{State, files};

const FILE_NAME: &str = "simulator.json";
const DAY: Duration = Duration::from_secs(86_400);
const LIFETIME_DAYS: u32 = 25 * 365;

/// One for each state folder. The root's own key is not kept.
#[derive(Serialize, Deserialize)]
pub struct Simulator {
    root: String,
    chip: SimulatedChip,
}

impl Document for Simulator {
    const KIND: &'static str = "simulator";
    const VERSION: u32 = 1;
}

impl Simulator {
    pub fn of(state: &State) -> Result<Self, Error> {
        let path = state.folder().join(FILE_NAME);
        if !path.exists() {
            files::write_once(&path, &Self::generate()?.to_json()?)?;
        }
        Ok(Self::from_json(&fs::read(&path).map_err(Error::at(&path))?)?)
    }

    fn generate() -> Result<Self, Error> {
        let now = SystemTime::now();
        let validity = Validity { from: now - DAY, until: now + LIFETIME_DAYS * DAY };
        let root = DevelopmentRoot::generate(Product::Milan, validity)?;
        let signer = root.appoint(KeyKind::Vcek, validity)?;
        // The highest patch levels, so that a workload's floor does not keep it from being simulated.
        let tcb = [u8::MAX, u8::MAX, 0, 0, 0, 0, u8::MAX, u8::MAX];
        let chip = Chip::new(&signer, Identity { chip_id: keys::random()?, tcb }, validity)?;
        let chip = SimulatedChip {
            key: chip.key_pkcs8()?,
            report: chip.report(&Guest::default())?.bytes().to_vec(),
            certificate_table: table::of(chip.certificate(), signer.certificate()),
        };
        Ok(Self { root: root.authority().root().to_pem(), chip })
    }

    pub fn root(&self) -> Result<Authority, Error> {
        Ok(Authority::development(Certificate::parse(self.root.as_bytes())?)?)
    }

    /// An archive to append to the guest's initramfs.
    pub fn archive(
        mut self,
        measurement: &[u8; 48],
        host_data: &[u8; 32],
    ) -> Result<Vec<u8>, Error> {
        self.chip.report.resize(report_layout::REPORT_BYTES, 0);
        self.chip.report[report_layout::MEASUREMENT].copy_from_slice(measurement);
        self.chip.report[report_layout::HOST_DATA].copy_from_slice(host_data);
        let json = serde_json::to_vec(&self.chip).map_err(std::io::Error::other)?;
        Ok([cpio_entry(SIMULATED_CHIP, &json), cpio_entry("TRAILER!!!", b"")].concat())
    }
}

/// Covers what a real measurement would, except the firmware, of which there is none.
pub fn measure(kernel: &[u8], initramfs: &[u8], command_line: &str, cpus: u16) -> [u8; 48] {
    let parts = [kernel, initramfs, command_line.as_bytes(), &cpus.to_le_bytes()];
    Sha384::digest(parts.map(Sha384::digest).concat()).into()
}

/// A regular file that only root can read, in the `newc` format.
fn cpio_entry(name: &str, contents: &[u8]) -> Vec<u8> {
    let fields = [0, 0o100_400, 0, 0, 1, 0, contents.len(), 0, 0, 0, 0, name.len() + 1, 0];
    let header = fields.map(|field| format!("{field:08x}")).concat();
    let mut entry = Vec::new();
    for part in [format!("070701{header}{name}\0").as_bytes(), contents] {
        entry.extend(part);
        entry.resize(entry.len().next_multiple_of(4), 0);
    }
    entry
}
