//! What a guest is made of, whichever back end launches it.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use cfx_formats::enrollment::PublishedPort;

use super::Error;
use crate::guest::BootFiles;

/// With no reboot allowed, a panic ends the guest. On a busy host the timer check would cause one.
const COMMAND_LINE: &str = "console=ttyS0 panic=-1 no_timer_check";

/// The kernel would silently drop the rest, and OVMF appends a few words of its own.
const LONGEST_COMMAND_LINE: usize = 2000;

/// Every processor with SEV-SNP marks encrypted pages with this address bit, and loses one bit.
pub(super) const C_BIT: u8 = 51;
pub(super) const REDUCED_PHYSICAL_BITS: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mode {
    Snp {
        /// OVMF's AmdSev build, on this machine.
        firmware: PathBuf,
        /// QEMU's name for it.
        vcpu_type: String,
    },
    /// Under QEMU's emulator, without memory encryption.
    Simulated,
}

impl Mode {
    pub fn is_simulated(&self) -> bool {
        *self == Self::Simulated
    }

    /// For progress lines.
    pub fn label(&self) -> &'static str {
        if self.is_simulated() { "simulated" } else { "SEV-SNP" }
    }
}

#[derive(Clone)]
pub struct Machine<'a> {
    /// What the host's tools show. It need not be unique.
    pub name: &'a str,
    pub files: &'a BootFiles,
    pub memory_mib: u64,
    pub cpus: u16,
    /// A host port of 0 asks for any free one. The guest's handle says which it became.
    pub ports: &'a [PublishedPort],
    /// Goes into every attestation report. A simulated guest has no firmware to take it.
    pub host_data: [u8; 32],
    /// A blank, sparse, writable disk: `/dev/vda`.
    pub disk_mib: Option<u64>,
    pub extra_command_line: String,
    pub mode: Mode,
}

/// The exact kernel command line of a guest, which its measurement covers.
pub fn command_line(extra: &str) -> String {
    format!("{COMMAND_LINE} {}", extra.trim()).trim_end().into()
}

impl Machine<'_> {
    pub fn command_line(&self) -> String {
        command_line(&self.extra_command_line)
    }

    pub(super) fn host_data_base64(&self) -> String {
        BASE64_STANDARD.encode(self.host_data)
    }

    pub(super) fn disk_bytes(&self) -> Option<u64> {
        self.disk_mib.map(|mib| mib.saturating_mul(1 << 20))
    }

    /// XML cannot carry every control character unchanged, and QEMU's `-cpu` has no way to quote.
    pub(super) fn validate(&self) -> Result<(), Error> {
        let refuse = |what, value: &str| Err(Error::Setting { what, value: value.into() });
        let line = self.command_line();
        let is_word = |text: &str| {
            !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || it == '-')
        };
        match &self.mode {
            _ if self.name.is_empty() || self.name.contains(char::is_control) => {
                refuse("name", self.name)
            }
            _ if line.len() > LONGEST_COMMAND_LINE || line.contains(char::is_control) => {
                refuse("kernel command line", &line)
            }
            _ if self.disk_mib == Some(0) => refuse("disk size", "0 MiB"),
            Mode::Snp { vcpu_type, .. } if !is_word(vcpu_type) => refuse("vCPU type", vcpu_type),
            _ => Ok(()),
        }
    }
}
