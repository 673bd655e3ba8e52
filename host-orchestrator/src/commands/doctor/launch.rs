//! `cfxctl doctor --launch`

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use cfx_attestation::verify;
use cfx_formats::doctor::{Finding, LaunchReport, SelfCheck};
use cfx_formats::document::Document;
use cfx_formats::workload::AttestationDemands;
use tempfile::NamedTempFile;

use super::{Doctor, lines};
use crate::fleet::{self, probe};
use crate::hosts::{self, HostOptions};
use crate::system::interrupt;
use crate::terminal;
use crate::terminal::failure::Failure;

pub fn launch(options: &Doctor, findings: Vec<Finding>) -> Result<(), Failure> {
    let out = options.out.display();
    let unwritable = |cause| Failure::refused(format_args!("cannot write {out}: {cause}"));
    let mut draft = draft(&options.out).map_err(unwritable)?;
    let mut report = LaunchReport {
        simulated: hosts::asks_to_simulate(options.simulate)?,
        cfx_version: env!("CARGO_PKG_VERSION").into(),
        uri: options.connect.clone(),
        findings,
        ..LaunchReport::default()
    };
    let host = HostOptions { connect: options.connect.clone(), simulate: options.simulate };
    let chosen = host.choose_for_probe(options.firmware.clone(), &options.vcpu_type);
    let demands = AttestationDemands {
        key_server: options.key_server.clone(),
        min_tcb: options.min_tcb.as_ref().map(ToString::to_string),
        ..AttestationDemands::default()
    };
    let probed = (chosen.map_err(fleet::Error::Host))
        .and_then(|chosen| probe::probe(chosen, demands, &mut report));
    interrupt::check()?;
    report.error = probed.err().map(|error| error.to_string());
    let failed = report.self_checks.iter().find(|check| !check.passed);
    let cause = report.error.clone().or(failed.map(|it| format!("{}: {}", it.name, it.found)));
    report.passed = cause.is_none();

    draft.write_all(&report.to_json()?).map_err(unwritable)?;
    draft.persist(&options.out).map_err(|failure| unwritable(failure.error))?;
    terminal::print(&report, &describe(&report, &options.out), options.json)?;
    cause.map_or(Ok(()), |cause| {
        Err(Failure::check_failed(format_args!(
            "the launch fails; send {out} with a bug report: {cause}"
        )))
    })
}

/// Only an earlier report is replaced.
fn draft(path: &Path) -> io::Result<NamedTempFile> {
    let is_report = || File::open(path).is_ok_and(|it| LaunchReport::from_reader(it).is_ok());
    if path.symlink_metadata().is_ok_and(|it| !it.is_file() || !is_report()) {
        return Err(io::Error::other(
            "it exists, and is no launch report; name another with --out",
        ));
    }
    NamedTempFile::with_prefix_in(".cfx-launch", std::path::absolute(path)?.with_file_name(""))
}

fn describe(report: &LaunchReport, file: &Path) -> String {
    // What only SEV-SNP needs does not bear on an emulated guest.
    let bears = |it: &&Finding| it.remedy.is_none() || it.prevents(report.simulated);
    let mut text = String::from_iter(report.findings.iter().filter(bears).map(lines));
    for SelfCheck { name, passed, found } in &report.self_checks {
        text += &format!("{:8} kernel, {name}: {found}\n", if *passed { "ok" } else { "FAILED" });
    }
    text.extend(report.verdict.as_ref().map(verify::describe));
    text.extend(report.measured_instead.as_ref().map(|it| format!("The host launched {it}.\n")));
    text.extend(report.chip.as_ref().map(|chip| format!("The chip is {chip}\n")));
    let simulated = terminal::simulation_label(report.simulated);
    let outcome = if report.passed { "passed" } else { "failed" };
    text + &format!("The launch {outcome}{simulated}. Its report is {}\n", file.display())
}
