//! The table of hashes that QEMU gives the firmware of a confidential guest.

use std::path::Path;

use sev::measurement::sev_hashes::SevHashes;

use super::{Error, MOST_FIRMWARE_BYTES, hashes_address, read};

/// For an emulated guest, which QEMU gives none.
pub struct HashTable {
    /// In the guest's memory.
    pub address: usize,
    pub bytes: [u8; 176],
}

impl HashTable {
    pub fn new(
        ovmf: &Path,
        kernel: &Path,
        initrd: &Path,
        command_line: &str,
    ) -> Result<Self, Error> {
        let address = hashes_address(&read(ovmf, MOST_FIRMWARE_BYTES)?, ovmf)?;
        let hashes = SevHashes::new(kernel.into(), Some(initrd.into()), Some(command_line));
        let bytes = hashes.and_then(|hashes| hashes.construct_table());
        Ok(Self { address, bytes: bytes.map_err(|cause| Error::Digest(cause.to_string()))? })
    }
}
