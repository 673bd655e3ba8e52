//! What a guest is made of, whichever back end launches it.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use cfx_attestation::measure::HashTable;
use cfx_formats::enrollment::PublishedPort;

use super::{Error, Network, Storage};
use crate::guest::BootFiles;

/// With no reboot allowed, a panic ends the guest. On a busy host the timer check would cause one.
const COMMAND_LINE: &str = "console=ttyS0 panic=-1 no_timer_check";

/// Shows a kernel that dies before its serial driver starts.
pub const EARLY_CONSOLE: &str = "earlyprintk=serial";

/// The first processor with SEV-SNP, so every host can offer it.
pub const USUAL_VCPU_TYPE: &str = "EPYC-Milan";

/// `NR_CPUS` of the guest kernel, which would leave any more idle.
pub(super) const MOST_CPUS: u16 = 64;

/// The kernel would silently drop the rest, and OVMF appends a few words of its own.
const LONGEST_COMMAND_LINE: usize = 2000;

/// Each takes one of the slots between the first disk and the network card.
pub const MOST_STORAGE: usize = 8;

/// Every processor with SEV-SNP marks encrypted pages with this address bit, and loses one bit.
pub(super) const C_BIT: u8 = 51;
pub(super) const REDUCED_PHYSICAL_BITS: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mode {
    Snp {
        /// On this machine.
        firmware: PathBuf,
        /// QEMU's name for it.
        vcpu_type: String,
    },
    /// Under QEMU's emulator, without memory encryption. Without firmware, QEMU starts the kernel.
    Simulated { firmware: Option<PathBuf> },
}

impl Mode {
    pub fn is_simulated(&self) -> bool {
        matches!(self, Self::Simulated { .. })
    }

    pub fn firmware(&self) -> Option<&Path> {
        self.platform().map(|(firmware, _)| firmware)
    }

    /// The firmware and the type of vCPU that the measurement covers.
    pub fn platform(&self) -> Option<(&Path, &str)> {
        match self {
            Self::Snp { firmware, vcpu_type } => Some((firmware, vcpu_type)),
            Self::Simulated { firmware } => Some((firmware.as_deref()?, USUAL_VCPU_TYPE)),
        }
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
    pub network: Network,
    /// Goes into every attestation report. A simulated guest has no firmware to take it.
    pub host_data: [u8; 32],
    /// A blank, sparse, writable disk: `/dev/vda`.
    pub disk_mib: Option<u64>,
    /// Disks that outlast the guest, all on its host.
    pub storage: &'a [Storage],
    pub extra_command_line: String,
    /// The SEV-SNP guest policy. The measurement does not cover it; each report shows it.
    pub policy: u64,
    pub mode: Mode,
}

/// The memory of a guest that has `usable` MiB left for programs and files.
pub fn memory_mib_for(usable: u64) -> u64 {
    const KERNEL: u64 = 64;
    // The kernel's record of each page takes 1/64 of it.
    let private = KERNEL + usable + usable / 48;
    // An encrypted guest gives 6% of all its memory to bounce buffers, within these bounds.
    private + (private * 6).div_ceil(94).clamp(64, 1024)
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

    /// QEMU's arguments that give an emulated guest's firmware what it gives a confidential one's: the
    /// table of hashes, and a kernel whose header it has not edited. `kernel` is the path on the host.
    pub(super) fn simulated_hashes(&self, kernel: &Path) -> Result<Vec<String>, Error> {
        let Mode::Simulated { firmware: Some(firmware) } = &self.mode else {
            return Ok(Vec::new());
        };
        let BootFiles { kernel: own, initramfs } = self.files;
        let table = HashTable::new(firmware, own, initramfs, &self.command_line())?;
        let not_text = || Error::Setting { what: "kernel", value: kernel.display().to_string() };
        let kernel = kernel.to_str().ok_or_else(not_text)?.replace(',', ",,");
        let mut arguments = vec!["-fw_cfg".into(), format!("name=opt/boot/kernel,file={kernel}")];
        for (index, word) in table.bytes.as_chunks().0.iter().enumerate() {
            let (address, word) = (table.address + 8 * index, u64::from_le_bytes(*word));
            let store = format!("loader,addr={address:#x},data={word:#x},data-len=8");
            arguments.extend(["-device".into(), store]);
        }
        Ok(arguments)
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
        if let Network::Link(link) = &self.network {
            let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
            if !(1..16).contains(&link.name().len()) || !link.name().chars().all(is_allowed) {
                return refuse("network device", link.name());
            }
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_of_any_size_keeps_its_usable_memory() {
        for usable in [16, 900, 1024, 4096, 16 << 10, 1 << 20] {
            let all = memory_mib_for(usable);
            let left = all - (all * 6 / 100).clamp(64, 1024) - all / 64;
            assert!((usable + 60..=usable + 64 + usable / 100).contains(&left), "{usable}: {left}");
        }
    }
}
