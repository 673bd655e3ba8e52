//! Launches a guest that runs nothing, and records each step of its way to an accepted report.
//!
//! Its key and its simulator are made for the occasion, so the host learns nothing, and no workload's
//! records change.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use cfx_attestation::measure::{self, SNP_ACTIVE};
use cfx_attestation::report::POLICY_USUAL;
use cfx_attestation::verify::{self, Policy, pins};
use cfx_channel::binding;
use cfx_channel::keys::PrivateKey;
use cfx_formats::doctor::{LaunchReport, SelfCheck};
use cfx_formats::production::BOOT_OPTION;
use cfx_formats::profile::sha256_hex;
use cfx_formats::workload::AttestationDemands;

use super::session::Session;
use super::simulator::Simulator;
use super::state::State;
use super::trust::{self, Expectation};
use super::{Error, launch};
use crate::guest::BootFiles;
use crate::hosts::{self, EARLY_CONSOLE, Handle, Host, Machine, Mode, Network, memory_mib_for};
use crate::system::janitor::Scratch;
use crate::terminal::progress::Step;

const NAME: &str = "doctor";
/// The second starts through the GHCB, and has a VMSA of its own in the measurement.
const CPUS: u16 = 2;
const USABLE_MEMORY_MIB: u64 = 256;
const PATIENCE: Duration = Duration::from_secs(180);

/// DebugSwap, which some versions of KVM turn on unasked.
const DEBUG_SWAP: u64 = 1 << 5;
const VCPU_TYPES: [&str; 4] = ["EPYC-Milan", "EPYC-Genoa", "EPYC-Turin", "EPYC-v4"];

/// Fills `report` as far as the launch gets.
pub fn probe(
    (host, mode): (Host, Mode),
    demands: AttestationDemands,
    report: &mut LaunchReport,
) -> Result<(), Error> {
    let (scratch, key) = (Scratch::temporary()?, PrivateKey::generate()?);
    let files = BootFiles::prepare(None, &scratch.path().join("boot"))?;
    let extra_command_line = format!("{EARLY_CONSOLE} {BOOT_OPTION} {}", SelfCheck::BOOT_OPTION);
    let command_line = hosts::command_line(&extra_command_line);
    let (ovmf, vcpu_type) = mode.platform().ok_or(Error::Unexpected)?;
    // libvirt cannot make emulated processors take turns.
    let cpus = if mode.is_simulated() && host.uri().is_some() { 1 } else { CPUS };
    let inputs = measure::Launch {
        ovmf,
        kernel: &files.kernel,
        initrd: Some(&files.initramfs),
        command_line: &command_line,
        vcpus: cpus.into(),
        vcpu_type,
        guest_features: SNP_ACTIVE,
    };
    let (measurement, host_data) =
        (measure::measure(&inputs)?, binding::host_data(key.public(), NAME));
    report.inputs.extend(
        [
            ("firmware_sha256", sha256_of(ovmf)?),
            ("kernel_sha256", sha256_of(&files.kernel)?),
            ("initramfs_sha256", sha256_of(&files.initramfs)?),
            ("command_line", command_line.clone()),
            ("vcpus", cpus.to_string()),
            ("vcpu_type", vcpu_type.into()),
            ("guest_features", format!("{SNP_ACTIVE:#x}")),
            ("policy", format!("{POLICY_USUAL:#x}")),
            ("host_data", hex::encode(host_data)),
            ("measurement", hex::encode(measurement)),
        ]
        .map(|(name, value)| (name.into(), value)),
    );

    let mut booted = BootFiles { kernel: files.kernel.clone(), initramfs: files.initramfs.clone() };
    let mut development_root = None;
    if mode.is_simulated() {
        let simulator = Simulator::of(&State::open(&scratch.path().join("state"))?)?;
        development_root = Some(simulator.root()?);
        let chip = simulator.archive(&measurement, &host_data)?;
        launch::append(&mut booted, &chip, scratch.path())?;
    }
    let machine = Machine {
        name: NAME,
        files: &booted,
        memory_mib: memory_mib_for(USABLE_MEMORY_MIB),
        cpus,
        ports: &[],
        network: Network::Slirp { has_egress: false },
        host_data,
        disk_mib: Some(1),
        storage: &[],
        extra_command_line,
        policy: POLICY_USUAL,
        mode: mode.clone(),
    };
    let expected = Expectation {
        operator: key.public(),
        name: NAME.into(),
        measurement,
        demands,
        development_root,
        history: None,
    };
    let step = Step::start(format_args!("Launching and attesting a guest ({})", mode.label()));
    let guest = host.launch(&machine, scratch.path())?;
    let attested = attest(guest.handle(), &key, &expected, &inputs, report);
    let console = String::from_utf8_lossy(&guest.handle().console()?).replace('\r', "");
    (report.self_checks, report.console) = (SelfCheck::all_in(&console), Some(console));
    attested
        .map(|()| step.finish())
        .map_err(|error| super::deploy::with_console(guest.handle(), error))
}

fn attest(
    guest: &Handle,
    key: &PrivateKey,
    expected: &Expectation,
    inputs: &measure::Launch,
    report: &mut LaunchReport,
) -> Result<(), Error> {
    let attestation = report.attestation.insert(Session::challenge(guest, key, NAME, PATIENCE)?);
    // This much can be told without the key server.
    let measured = cfx_attestation::report::Report::parse(&attestation.quote.report)?.measurement();
    report.inputs.insert("reported_measurement".into(), hex::encode(measured));
    if measured != expected.measurement {
        report.measured_instead = explain(inputs, measured);
    }
    // As for a guest that is to get its first secret.
    let require_patched = expected.development_root.is_none();
    let policy = Policy { require_patched, ..expected.policy(attestation)? };
    let evidence = expected.complete(attestation, &policy)?;
    report.chip = Some(pins::host_of(&evidence));
    trust::accept(report.verdict.insert(verify::verify(&evidence, &policy, SystemTime::now())))
}

/// Looks among what hosts are known to change for the launch that has this measurement.
fn explain(asked: &measure::Launch, measured: [u8; 48]) -> Option<String> {
    let features = [SNP_ACTIVE, SNP_ACTIVE | DEBUG_SWAP];
    let mut launches = VCPU_TYPES.into_iter().flat_map(|vcpu_type| {
        features.map(|guest_features| measure::Launch { vcpu_type, guest_features, ..*asked })
    });
    let found = launches.find(|launch| measure::measure(launch).is_ok_and(|it| it == measured))?;
    Some(format!("vCPU type {} with guest features {:#x}", found.vcpu_type, found.guest_features))
}

fn sha256_of(path: &Path) -> Result<String, Error> {
    Ok(sha256_hex(&fs::read(path).map_err(Error::at(path))?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guest::Build;

    #[test]
    fn a_wrong_measurement_is_traced_to_the_processor_that_gives_it() {
        let asked = measure::Launch {
            ovmf: &Build::Firmware.obtain().unwrap(),
            kernel: Path::new("/dev/null"),
            initrd: None,
            command_line: "",
            vcpus: 2,
            vcpu_type: "EPYC-Milan",
            guest_features: 1,
        };
        let given = measure::Launch { vcpu_type: "EPYC-Genoa-v2", guest_features: 0x21, ..asked };
        let found = explain(&asked, measure::measure(&given).unwrap());
        assert_eq!(found.unwrap(), "vCPU type EPYC-Genoa with guest features 0x21");
        assert_eq!(explain(&asked, [0; 48]), None);
    }
}
