//! The ATTESTATION_REPORT structure of AMD's SEV-SNP firmware ABI.
//!
//! Versions 2 to 6 differ only in giving meaning to reserved bytes. A report keeps the bytes that it
//! came as, so that the signature also covers those which cfx does not interpret.

use std::ops::RangeInclusive;

pub use cfx_formats::production::report_layout::{REPORT_BYTES, SCALAR_BYTES, SIGNED_BYTES};

use crate::encoding;
use crate::product::{Cpuid, KeyKind};

pub const VERSIONS: RangeInclusive<u32> = 2..=6;
pub const ECDSA_P384_SHA384: u32 = 1;

/// SMT is allowed; debugging and migration agents are not. Bit 17 must be set.
pub const POLICY_USUAL: u64 = 0x3_0000;
pub const POLICY_MIGRATION_AGENT: u64 = 1 << 18;
pub const POLICY_DEBUG: u64 = 1 << 19;
pub const POLICY_NO_PAGE_MOVES: u64 = 1 << 25;
pub const PLATFORM_SMT: u64 = 1;
pub const PLATFORM_CIPHERTEXT_HIDING: u64 = 1 << 4;
/// Since its last reset, the firmware has found no two addresses that reach the same memory.
pub const PLATFORM_ALIAS_CHECK: u64 = 1 << 5;

pub(crate) mod offset {
    use cfx_formats::production::report_layout;

    pub const VERSION: usize = 0x00;
    pub const POLICY: usize = 0x08;
    pub const VMPL: usize = 0x30;
    pub const SIGNATURE_ALGORITHM: usize = 0x34;
    pub const CURRENT_TCB: usize = 0x38;
    pub const PLATFORM_INFO: usize = 0x40;
    pub const KEY_INFO: usize = 0x48;
    pub const REPORT_DATA: usize = report_layout::REPORT_DATA.start;
    pub const MEASUREMENT: usize = report_layout::MEASUREMENT.start;
    pub const HOST_DATA: usize = report_layout::HOST_DATA.start;
    pub const REPORTED_TCB: usize = 0x180;
    pub const CPUID: usize = 0x188;
    pub const CHIP_ID: usize = 0x1a0;
    pub const COMMITTED_TCB: usize = 0x1e0;
    pub const LAUNCH_TCB: usize = 0x1f0;
    pub const LAUNCH_MITIGATIONS: usize = 0x1f8;
    pub const CURRENT_MITIGATIONS: usize = 0x200;
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not an attestation report: {0}")]
    Encoding(#[from] encoding::Error),
    #[error("not an attestation report: it has {0} bytes, and a report has {REPORT_BYTES}")]
    Length(usize),
}

/// What a report claims. None of it is true until [`verify`](crate::verify::verify) accepts it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report(pub(crate) [u8; REPORT_BYTES]);

impl Report {
    /// Takes binary, hex or PEM.
    pub fn parse(input: &[u8]) -> Result<Self, Error> {
        let bytes = encoding::decode(input)?;
        match bytes.split_first_chunk() {
            Some((report, rest)) if rest.trim_ascii().is_empty() => Ok(Self(*report)),
            _ => Err(Error::Length(bytes.len())),
        }
    }

    pub fn bytes(&self) -> &[u8; REPORT_BYTES] {
        &self.0
    }

    fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[offset + index])
    }

    pub fn version(&self) -> u32 {
        u32::from_le_bytes(self.field(offset::VERSION))
    }

    pub fn policy(&self) -> u64 {
        u64::from_le_bytes(self.field(offset::POLICY))
    }

    pub fn vmpl(&self) -> u32 {
        u32::from_le_bytes(self.field(offset::VMPL))
    }

    pub fn signature_algorithm(&self) -> u32 {
        u32::from_le_bytes(self.field(offset::SIGNATURE_ALGORITHM))
    }

    pub fn platform_info(&self) -> u64 {
        u64::from_le_bytes(self.field(offset::PLATFORM_INFO))
    }

    /// Nothing if the host has turned signing off, or the key is of a kind that came later.
    pub fn key_kind(&self) -> Option<KeyKind> {
        match self.0[offset::KEY_INFO] >> 2 & 0b111 {
            0 => Some(KeyKind::Vcek),
            1 => Some(KeyKind::Vlek),
            _ => None,
        }
    }

    pub fn report_data(&self) -> [u8; 64] {
        self.field(offset::REPORT_DATA)
    }

    pub fn measurement(&self) -> [u8; 48] {
        self.field(offset::MEASUREMENT)
    }

    pub fn host_data(&self) -> [u8; 32] {
        self.field(offset::HOST_DATA)
    }

    /// The TCB from which the signing key is derived.
    pub fn reported_tcb(&self) -> [u8; 8] {
        self.field(offset::REPORTED_TCB)
    }

    /// The TCB that the chip had when the guest started.
    pub fn launch_tcb(&self) -> [u8; 8] {
        self.field(offset::LAUNCH_TCB)
    }

    /// The TCB below which the host can no longer take the chip.
    pub fn committed_tcb(&self) -> [u8; 8] {
        self.field(offset::COMMITTED_TCB)
    }

    pub fn has_alias_check(&self) -> bool {
        self.platform_info() & PLATFORM_ALIAS_CHECK != 0
    }

    /// The mitigations that the firmware had verified when the guest started, one in each bit.
    pub fn launch_mitigations(&self) -> u64 {
        self.mitigations(offset::LAUNCH_MITIGATIONS)
    }

    pub fn current_mitigations(&self) -> u64 {
        self.mitigations(offset::CURRENT_MITIGATIONS)
    }

    /// Before version 5 the bytes are reserved, and show none.
    fn mitigations(&self, offset: usize) -> u64 {
        if self.version() >= 5 { u64::from_le_bytes(self.field(offset)) } else { 0 }
    }

    /// Reports have it from version 3 on.
    pub fn cpuid(&self) -> Option<Cpuid> {
        let [family, model, stepping] = self.field(offset::CPUID);
        (self.version() >= 3).then_some(Cpuid { family, model, stepping })
    }

    /// Nothing if the host masks it.
    pub fn chip_id(&self) -> Option<[u8; 64]> {
        Some(self.field(offset::CHIP_ID)).filter(|id| *id != [0; 64])
    }

    /// Big-endian r and s, unless the reserved bytes after them hold anything.
    pub(crate) fn signature(&self) -> Option<[[u8; SCALAR_BYTES]; 2]> {
        let mut scalars = [0, SCALAR_BYTES].map(|start| self.field(SIGNED_BYTES + start));
        scalars.iter_mut().for_each(|scalar| scalar.reverse());
        self.0[SIGNED_BYTES + 2 * SCALAR_BYTES..].iter().all(|byte| *byte == 0).then_some(scalars)
    }
}
