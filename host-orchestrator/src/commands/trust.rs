//! `cfxctl trust show`, `add` and `remove`

use std::path::PathBuf;

use cfx_attestation::product::ChipId;
use cfx_attestation::verify::pins::PROVIDER_PREFIX;
use cfx_formats::attestation::{Floor, Pins};
use clap::{Args, Subcommand};

use crate::fleet::Error;
use crate::fleet::state::State;
use crate::hosts::asks_to_simulate;
use crate::terminal;
use crate::terminal::failure::Failure;
use crate::workload::file::WorkloadFile;

#[derive(Debug, Subcommand)]
pub enum Trust {
    /// List a workload's hosts, and the floor that each has reached
    Show(Subject),
    /// Let one more host run the workload's guests
    Add(Change),
    /// Refuse a host from now on, and forget its floor
    Remove(Change),
}

#[derive(Debug, Args)]
pub struct Subject {
    /// The workload
    #[arg(long, value_name = "FILE", default_value = "workload.toml")]
    workload: PathBuf,
    /// The hosts of simulated guests; also CFX_SIMULATE=1, or guest.simulate in the workload
    #[arg(long)]
    simulate: bool,
    /// Print the hosts as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Args)]
pub struct Change {
    /// Its chip id, as `cfxctl doctor --launch` prints it, or provider:NAME for a cloud's VLEK
    #[arg(value_name = "HOST", value_parser = host)]
    host: String,
    #[command(flatten)]
    subject: Subject,
}

fn host(text: &str) -> Result<String, cfx_attestation::encoding::Error> {
    let is_provider = text.starts_with(PROVIDER_PREFIX);
    if is_provider { Ok(text.into()) } else { Ok(text.parse::<ChipId>()?.to_string()) }
}

pub fn run(command: &Trust) -> Result<(), Failure> {
    carry_out(command).map_err(Error::into_failure)
}

fn carry_out(command: &Trust) -> Result<(), Error> {
    let (Trust::Show(subject)
    | Trust::Add(Change { subject, .. })
    | Trust::Remove(Change { subject, .. })) = command;
    let workload = WorkloadFile::load(&subject.workload)?;
    let simulated = asks_to_simulate(subject.simulate || workload.settings.guest.simulate)?;
    let is_listed = !simulated && !workload.settings.attestation.chip_ids.is_empty();
    let state = match command {
        Trust::Show(_) => State::of_user_or_empty()?,
        _ => State::of_user()?,
    };
    state.follow(&workload.path)?;
    let file = state.pin_file(&workload.path, simulated)?;
    match command {
        Trust::Show(_) => {}
        Trust::Add(_) if is_listed => return Err(Error::ListedChips(workload.path)),
        Trust::Remove(Change { host, .. }) if is_listed && lists(&workload, host) => {
            return Err(Error::ListedChips(workload.path));
        }
        Trust::Add(Change { host, .. }) => file.update(|pins| {
            let mut pins = pins.cloned().unwrap_or_default();
            pins.hosts.entry(host.clone()).or_default();
            Ok(pins)
        })?,
        Trust::Remove(Change { host, .. }) => file.update(|pins| {
            let mut pins = pins.cloned().unwrap_or_default();
            pins.hosts.remove(host).ok_or_else(|| Error::UnknownHost(host.clone()))?;
            Ok(pins)
        })?,
    }
    let pins = file.read()?;
    let text: String = match &pins {
        None => "No host yet: the first enrolment pins its own.\n".into(),
        Some(pins) if pins.hosts.is_empty() => "No host is trusted.\n".into(),
        Some(Pins { hosts, .. }) => hosts.iter().map(lines).collect(),
    };
    Ok(terminal::print(&pins.unwrap_or_default(), &text, subject.json)?)
}

fn lists(workload: &WorkloadFile, wanted: &str) -> bool {
    workload.settings.attestation.chip_ids.iter().any(|it| host(it).is_ok_and(|it| it == wanted))
}

fn lines((host, floor): (&String, &Option<Floor>)) -> String {
    let Some(Floor { product, tcb, alias_check, mitigations }) = floor else {
        return format!("{host}\n  not seen yet\n");
    };
    let alias_check = if *alias_check { ", the alias check" } else { "" };
    format!("{host}\n  {product}; at least {tcb}{alias_check} and mitigations {mitigations:#x}\n")
}
