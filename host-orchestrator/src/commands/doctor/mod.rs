//! `cfxctl doctor`: what a host lacks, and how to get it.

mod launch;
mod start;

use std::path::PathBuf;
use std::process::Command;

use cfx_attestation::tcb::Tcb;
use cfx_formats::doctor::NeededBy::{EveryGuest, Registries, SnpGuests};
use cfx_formats::doctor::{Diagnosis, Finding, NeededBy};
use clap::Args;

use crate::guest::{self, Build};
use crate::hosts::{self, Host};
use crate::system::interrupt;
use crate::system::janitor::Scratch;
use crate::system::tool;
use crate::terminal;
use crate::terminal::failure::Failure;

#[derive(Debug, Args)]
pub struct Doctor {
    /// Examine this libvirt host [default: QEMU on this machine]
    #[arg(long, value_name = "LIBVIRT_URI")]
    pub connect: Option<String>,
    /// The firmware that workloads name in guest.firmware [default: CFX_FIRMWARE, or cfx's own]
    #[arg(long, value_name = "FILE")]
    pub firmware: Option<PathBuf>,
    /// Also boot a small guest, attest it, and run the kernel's self-checks; writes a file for bug reports
    #[arg(long)]
    pub launch: bool,
    /// Emulate that guest, without SEV-SNP; also CFX_SIMULATE=1
    #[arg(long, requires = "launch")]
    pub simulate: bool,
    /// QEMU's name for its processor, as in guest.vcpu_type
    #[arg(long, value_name = "NAME", default_value = hosts::USUAL_VCPU_TYPE, requires = "launch")]
    pub vcpu_type: String,
    /// The least patch levels, as in attestation.min_tcb [default: those of AMD's bulletins]
    #[arg(long, value_name = "LEVELS", requires = "launch")]
    pub min_tcb: Option<Tcb>,
    /// A mirror of AMD's key server
    #[arg(long, value_name = "URL", requires = "launch")]
    pub key_server: Option<String>,
    /// The file to write
    #[arg(long, value_name = "FILE", default_value = "cfx-launch.json", requires = "launch")]
    pub out: PathBuf,
    /// Print JSON instead of a line for each need
    #[arg(long)]
    pub json: bool,
}

pub fn doctor(options: &Doctor) -> Result<(), Failure> {
    let host = Host::open(options.connect.as_deref())?;
    let mut findings = host.findings().to_vec();
    findings.extend(host.private_network_finding()?);
    // These are needed on this machine, whichever host runs the guests.
    findings.push(firmware(options.firmware.clone())?);
    findings.push(packages(EveryGuest, "kernel packages", Build::Kernel.check_packages())?);
    let initramfs = guest::check_initramfs_packages(Scratch::temporary()?.path());
    findings.push(packages(EveryGuest, "initramfs packages", initramfs)?);
    findings.push(skopeo());
    interrupt::check()?;
    if options.launch {
        return launch::launch(options, findings);
    }

    if !findings.iter().any(|it| it.prevents(false)) {
        findings.push(start::finding(&host, options.firmware.clone())?);
    }
    let can_launch = |simulated| !findings.iter().any(|it| it.prevents(simulated));
    let (can_launch_snp, can_launch_simulated) = (can_launch(false), can_launch(true));
    let mut text: String = findings.iter().map(lines).collect();
    if can_launch_snp {
        text +=
            &format!("SEV-SNP guests can launch on {}; --launch also attests one.\n", host.name());
    }
    let uri = options.connect.clone();
    let diagnosis = Diagnosis { uri, can_launch_snp, can_launch_simulated, findings };
    terminal::print(&diagnosis, &text, options.json)?;
    let simulated = match (can_launch_snp, can_launch_simulated) {
        (true, _) => return Ok(()),
        (false, true) => "simulated ones can, with --simulate",
        (false, false) => "nor can simulated ones",
    };
    Err(Failure::check_failed(format_args!(
        "SEV-SNP guests cannot launch on {}; {simulated}",
        host.name()
    )))
}

fn firmware(named: Option<PathBuf>) -> Result<Finding, Failure> {
    match hosts::named_firmware(named, None) {
        Ok(Some(path)) => Ok(SnpGuests.finding("firmware", path.display())),
        Ok(None) => packages(SnpGuests, "firmware", Build::Firmware.check_packages()),
        Err(error) => Ok(SnpGuests.finding("firmware", error).lacking(hosts::FIRMWARE_REMEDY)),
    }
}

fn packages(
    guests: NeededBy,
    subject: &str,
    checked: Result<(), guest::Error>,
) -> Result<Finding, Failure> {
    match checked {
        Ok(()) => Ok(guests.finding(subject, "all that it takes is installed on this machine")),
        Err(
            error @ (guest::Error::Tool(tool::Error::Failed(_)) | guest::Error::Damaged { .. }),
        ) => {
            let said = error.to_string();
            let (found, remedy) = said.split_once("; ").unwrap_or((&said, "install them"));
            Ok(guests.finding(subject, found).lacking(remedy))
        }
        Err(error) => Err(error.into()),
    }
}

fn skopeo() -> Finding {
    match tool::run(Command::new("skopeo").arg("--version"), "skopeo", |_| {}) {
        Ok(version) => Registries.finding("registries", String::from_utf8_lossy(&version).trim()),
        Err(_) => Registries
            .finding("registries", "skopeo does not run")
            .lacking("as root, run: apt-get install skopeo"),
    }
}

fn lines(Finding { subject, found, remedy, .. }: &Finding) -> String {
    match remedy {
        None => format!("ok       {subject}: {found}\n"),
        Some(remedy) => format!("lacking  {subject}: {found}\n         -> {remedy}\n"),
    }
}
