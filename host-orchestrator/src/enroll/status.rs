//! `cfxctl status [NAME]`

use std::io;
use std::time::Duration;

use cfx_formats::agent::Slot;
use cfx_formats::enrollment::{Enrollment, FleetStatus, GuestStatus, Health};

use super::Error;
use super::arguments::Status;
use super::state::GuestFolder;
use crate::failure::Failure;
use crate::guest::{self, Agent};
use crate::hosts::Handle;
use crate::interrupt;
use crate::pipeline::summary;
use crate::workload::{self, readiness};

/// How long a guest gets to answer, and then its readiness command to succeed.
const PATIENCE: Duration = Duration::from_secs(20);

pub fn status(options: &Status) -> Result<(), Failure> {
    let folders = match &options.name {
        Some(name) => vec![GuestFolder::existing(name)?],
        None => GuestFolder::all()?,
    };
    let guests = folders.iter().map(examine).collect::<Result<Vec<_>, _>>()?;
    interrupt::check()?;
    let is_failing =
        |guest: &&GuestStatus| matches!(guest.health, Health::Unhealthy | Health::Down);
    let failing: Vec<_> = guests.iter().filter(is_failing).map(|it| it.name.clone()).collect();
    print(guests, options.json)?;
    match failing.join(", ") {
        names if names.is_empty() => Ok(()),
        names => Err(Failure::check_failed(format_args!("not healthy: {names}"))),
    }
}

/// Reaches the agent of a guest that is up.
pub(super) fn reach(guest: &Handle) -> Result<Agent, guest::Error> {
    let mut agent = Agent::over(guest.connect()?)?;
    agent.hello(PATIENCE)?;
    Ok(agent)
}

fn examine(folder: &GuestFolder) -> Result<GuestStatus, Error> {
    let record = folder.record()?;
    let mut registers = None;
    let (health, detail) = match (folder.is_up(), &record) {
        (Err(error), _) => (Health::Unhealthy, Some(error.to_string())),
        (Ok(false), _) => (Health::Down, Some("QEMU has ended".into())),
        (Ok(true), None) => (Health::Starting, None),
        (Ok(true), Some(record)) => (reach(&folder.booted()?).map_err(workload::Error::from))
            .and_then(|mut agent| {
                registers = Some(agent.registers()?);
                ask(&mut agent, record)
            })
            .unwrap_or_else(|error| (Health::Unhealthy, Some(error.to_string()))),
    };
    Ok(GuestStatus { detail, registers, ..described(folder, record, health) })
}

fn ask(
    agent: &mut Agent,
    record: &Enrollment,
) -> Result<(Health, Option<String>), workload::Error> {
    let problem = match agent.wait(Slot::Main, Duration::ZERO)?.map(|outcome| outcome.status) {
        Some(0) if record.checks.is_empty() => return Ok((Health::Completed, None)),
        Some(status) => Some(format!("the workload ended with {}", readiness::ending(status))),
        None => readiness::first_unmet(agent, &record.checks, PATIENCE)?,
    };
    Ok((if problem.is_some() { Health::Unhealthy } else { Health::Healthy }, problem))
}

pub(super) fn described(
    folder: &GuestFolder,
    record: Option<Enrollment>,
    health: Health,
) -> GuestStatus {
    let simulated = record.as_ref().map_or(folder.is_simulated(), |record| record.simulated);
    let (image_id, ports) = record.map(|record| (record.image_id, record.ports)).unzip();
    let (name, ports) = (folder.name.clone(), ports.unwrap_or_default());
    GuestStatus { name, health, detail: None, simulated, registers: None, image_id, ports }
}

pub(super) fn print(guests: Vec<GuestStatus>, json: bool) -> io::Result<()> {
    let text = if guests.is_empty() {
        "No guests.\n".into()
    } else {
        guests.iter().map(line).collect::<String>()
    };
    summary::print(&FleetStatus { guests }, &text, json)
}

fn line(guest: &GuestStatus) -> String {
    let mut line = format!("{}: {}", guest.name, format!("{:?}", guest.health).to_lowercase());
    line.extend(guest.detail.iter().map(|detail| format!(" ({detail})")));
    line.extend(
        guest.ports.iter().map(|it| format!(", port {} at 127.0.0.1:{}", it.guest, it.host)),
    );
    line.extend(guest.registers.map(|registers| format!(", {}", registers.describe())));
    if guest.simulated {
        line += " [simulated: no SEV-SNP hardware, not attested]";
    } else {
        line += " [SEV-SNP, not attested]";
    }
    line + "\n"
}
