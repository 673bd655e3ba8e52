//! Reads the evidence that the command line names.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cfx_attestation::authority::Authority;
use cfx_attestation::collateral::Supplied;
use cfx_attestation::encoding::MOST_BYTES;
use cfx_attestation::report::Report;
use cfx_attestation::x509::{Certificate, Signed};

use super::arguments::EvidenceFiles;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{path}: {reason}")]
    Malformed { path: PathBuf, reason: String },
}

impl EvidenceFiles {
    pub fn supplied(&self) -> Result<Supplied, Error> {
        let (report, mut certificates) = (load(&self.report, Report::parse)?, Vec::new());
        for path in &self.certificates {
            certificates.extend(load(path, Certificate::parse_all)?);
        }
        Ok(Supplied { product: self.product, ..Supplied::new(report, certificates) })
    }

    pub fn development_root(&self) -> Result<Option<Authority>, Error> {
        let Some(path) = &self.development_root else { return Ok(None) };
        let root = Authority::development(load(path, Certificate::parse)?);
        root.map(Some).map_err(|cause| malformed(path, cause))
    }
}

/// Stops just past the size that the parsers refuse, so the file may be endless.
pub fn load<T, E: Display>(path: &Path, parse: fn(&[u8]) -> Result<T, E>) -> Result<T, Error> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(_) => parse(&bytes).map_err(|cause| malformed(path, cause)),
        Err(cause) => Err(Error::Unreadable { path: path.into(), cause }),
    }
}

fn malformed(path: &Path, reason: impl Display) -> Error {
    Error::Malformed { path: path.into(), reason: reason.to_string() }
}
