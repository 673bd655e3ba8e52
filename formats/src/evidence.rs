//! What traces a running guest back to its source image.

use serde::{Deserialize, Serialize};

use crate::deployment::{BoundFile, Signed};
use crate::document::Document;
use crate::production::Quote;
use crate::workload::AttestationDemands;

/// One session's report, with the values that its data was made from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attestation {
    #[serde(with = "hex")]
    pub nonce: [u8; 32],
    #[serde(with = "hex")]
    pub guest_key: [u8; 32],
    pub quote: Quote,
}

/// `evidence.json`: a [`Statement`], signed by the operator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bundle {
    #[serde(with = "hex")]
    pub operator_key: [u8; 32],
    pub statement: Signed,
}

impl Bundle {
    pub const FILE_NAME: &str = "evidence.json";
}

impl Document for Bundle {
    const KIND: &'static str = "evidence bundle";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statement {
    pub guest: String,
    /// In seconds since 1970. Certificates are judged as of then.
    pub exported_at: u64,
    pub attestation: Attestation,
    /// The chip's certificate and its chain, in PEM.
    pub certificates: Vec<String>,
    /// DER, in hex.
    pub revocation_list: Option<String>,
    pub demands: AttestationDemands,
    pub manifest: Signed,
    /// The operator's keyed hash of the values of all files, secret ones too.
    pub values: Option<String>,
    pub command_line: String,
    pub cpus: u16,
    /// Absent for a simulated guest that booted without firmware.
    pub vcpu_type: Option<String>,
    /// For a simulated guest, in PEM.
    pub development_root: Option<String>,
}

impl Document for Statement {
    const KIND: &'static str = "evidence statement";
    const VERSION: u32 = 1;
}

/// What `cfxctl evidence verify --json` prints of a bundle that holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trace {
    pub guest: String,
    pub exported_at: u64,
    pub simulated: bool,
    pub operator_key: String,
    pub measurement: String,
    pub release: String,
    pub image_id: String,
    pub source: String,
    pub source_image_id: String,
    pub files: Vec<BoundFile>,
    pub values: Option<String>,
    /// Of the data for which the workload has asked a report, if that was checked too.
    pub data_sha256: Option<String>,
}

impl Document for Trace {
    const KIND: &'static str = "evidence trace";
    const VERSION: u32 = 1;
}
