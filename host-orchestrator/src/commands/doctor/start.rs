//! Starts an SEV-SNP guest and ends it at once.
//!
//! libvirt finds its capabilities outside a guest's AppArmor profile, and the secure processor checks a
//! guest only as it starts. So a host can pass every other test and launch nothing.

use std::path::PathBuf;

use cfx_attestation::report::POLICY_USUAL;
use cfx_formats::doctor::Finding;
use cfx_formats::doctor::NeededBy::SnpGuests;

use crate::guest::{BootFiles, Build};
use crate::hosts::{self, Error, Host, Machine, Mode, Network, USUAL_VCPU_TYPE, memory_mib_for};
use crate::system::interrupt;
use crate::system::janitor::Scratch;
use crate::terminal::failure::Failure;

const SUBJECT: &str = "a start";
const USABLE_MEMORY_MIB: u64 = 128;

/// It builds nothing, since that takes minutes.
pub fn finding(host: &Host, firmware: Option<PathBuf>) -> Result<Finding, Failure> {
    let firmware = match hosts::named_firmware(firmware, None)? {
        None => Build::Firmware.if_ready()?,
        named => named,
    };
    let (Some(firmware), Some(kernel)) = (firmware, Build::Kernel.if_ready()?) else {
        let found =
            "not tried, since the kernel or the firmware is not built yet; --launch builds them";
        return Ok(SnpGuests.finding(SUBJECT, found));
    };
    let scratch = Scratch::temporary()?;
    let machine = Machine {
        name: "doctor",
        files: &BootFiles::prepare(Some(kernel), &scratch.path().join("boot"))?,
        memory_mib: memory_mib_for(USABLE_MEMORY_MIB),
        cpus: 1,
        ports: &[],
        network: Network::Slirp { has_egress: false },
        host_data: [0; 32],
        disk_mib: None,
        storage: &[],
        extra_command_line: String::new(),
        policy: POLICY_USUAL,
        mode: Mode::Snp { firmware, vcpu_type: USUAL_VCPU_TYPE.into() },
    };
    let started = host.launch(&machine, scratch.path()).map(drop);
    interrupt::check()?;
    Ok(match started {
        Ok(()) => SnpGuests.finding(SUBJECT, "an SEV-SNP guest was started, and ended again"),
        Err(Error::Explained { cause, remedy }) => {
            SnpGuests.finding(SUBJECT, cause).lacking(remedy)
        }
        Err(error) => SnpGuests.finding(SUBJECT, error).lacking(
            "see `dmesg` on the host; `cfxctl doctor --launch` writes a file for a bug report",
        ),
    })
}
