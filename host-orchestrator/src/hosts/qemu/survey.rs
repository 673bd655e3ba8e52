//! What this machine has of what plain QEMU needs.

use std::arch::x86_64::__cpuid;
use std::process::Command;
use std::{fmt, fs};

use cfx_formats::doctor::Finding;
use cfx_formats::doctor::NeededBy::{EveryGuest, SnpGuests};
use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::{PACKAGE, QEMU};
use crate::system::tool;

const FIRST_QEMU_WITH_SNP: Version = Version(9, 1);

/// The CPUID leaf for memory encryption, and its bit in EAX.
const ENCRYPTION_LEAF: u32 = 0x8000_001f;
const SNP_BIT: u32 = 1 << 4;

const KVM_SWITCH: &str = "/sys/module/kvm_amd/parameters/sev_snp";

/// Major and minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl Version {
    /// The version that follows `label` in `text`.
    pub fn after(label: &str, text: &str) -> Option<Self> {
        let word = text.split_once(label)?.1.split_whitespace().next()?;
        let mut numbers = word.split('.').map(str::parse);
        Some(Self(numbers.next()?.ok()?, numbers.next()?.ok()?))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

pub fn findings() -> Vec<Finding> {
    vec![
        processor(),
        kvm(),
        device("/dev/kvm", "load kvm_amd, and join the group that owns the device"),
        device("/dev/sev", "load ccp with AMD's SEV firmware, and give your user access to it"),
        qemu(),
    ]
}

fn processor() -> Finding {
    let has_snp =
        __cpuid(0x8000_0000).eax >= ENCRYPTION_LEAF && __cpuid(ENCRYPTION_LEAF).eax & SNP_BIT != 0;
    let found = if has_snp { "offers SEV-SNP" } else { "does not offer SEV-SNP" };
    let remedy =
        "use an AMD EPYC 7003 or later, outside any virtual machine, or reach one with --connect";
    SnpGuests.finding("processor", found).lacking_unless(has_snp, remedy)
}

fn kvm() -> Finding {
    let (is_on, found) = match fs::read_to_string(KVM_SWITCH).as_deref().map(str::trim) {
        Ok("Y" | "1") => (true, "kvm_amd has sev_snp on"),
        Ok(_) => (false, "kvm_amd has sev_snp off"),
        Err(_) => (false, "kvm_amd is not loaded, or knows no SEV-SNP"),
    };
    let remedy = "turn on SEV-SNP and the IOMMU in the BIOS, and boot Linux 6.11 or later with \
                  kvm_amd.sev_snp=1";
    SnpGuests.finding("KVM SNP", found).lacking_unless(is_on, remedy)
}

fn device(path: &str, remedy: &str) -> Finding {
    match access(path, Access::READ_OK | Access::WRITE_OK) {
        Ok(()) => SnpGuests.finding(path, "can be read and written"),
        Err(Errno::NOENT) => SnpGuests.finding(path, "does not exist").lacking(remedy),
        Err(cause) => SnpGuests.finding(path, cause.kind()).lacking(remedy),
    }
}

fn qemu() -> Finding {
    let printed = tool::run(Command::new(QEMU).arg("--version"), PACKAGE, |_| {});
    let remedy = format!("as root, run: apt-get install {PACKAGE}");
    match printed {
        Ok(text) => judge_qemu(Version::after("version", &String::from_utf8_lossy(&text))),
        Err(tool::Error::Missing { .. }) => {
            EveryGuest.finding("QEMU", format_args!("{QEMU} is missing")).lacking(&remedy)
        }
        Err(error) => EveryGuest.finding("QEMU", error).lacking(&remedy),
    }
}

pub fn judge_qemu(version: Option<Version>) -> Finding {
    let found = version.map_or("of an unknown version".into(), |it| format!("version {it}"));
    let remedy =
        format!("use Debian 13, or on Debian 12: apt-get install -t bookworm-backports {PACKAGE}");
    SnpGuests
        .finding(&format!("QEMU {FIRST_QEMU_WITH_SNP}"), found)
        .lacking_unless(version >= Some(FIRST_QEMU_WITH_SNP), &remedy)
}
