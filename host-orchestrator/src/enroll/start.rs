//! `cfxctl enroll vm NAME --workload FILE`

use cfx_formats::enrollment::{Enrollment, GuestStatus, Health};

use super::arguments::EnrollVm;
use super::state::GuestFolder;
use super::{Error, status};
use crate::failure::Failure;
use crate::hosts::Host;
use crate::interrupt;
use crate::janitor::Scratch;
use crate::progress::Step;
use crate::workload::file::{Stage, WorkloadFile};
use crate::workload::launch::Launcher;
use crate::workload::{self, readiness, release};

pub fn enroll(options: &EnrollVm) -> Result<(), Failure> {
    // A mistyped URI is better heard of before the release is unpacked.
    Host::open(options.host.connect.as_deref())?;
    let folder = GuestFolder::named(&options.name)?;
    if folder.is_up()? {
        return Err(Error::Running(folder.name).into());
    }
    let workload = WorkloadFile::load(&options.workload)?;
    let settings = &workload.settings;
    let scratch = Scratch::temporary()?;
    let release = options.release.clone().unwrap_or_else(|| workload.default_release());
    let container = release::open_protected(&workload, &release, &scratch.path().join("image"))?;
    let main = container.process(&container.command().ok_or(workload::Error::NoCommand)?)?;
    let checks = readiness::checks(settings, &container)?;
    let launcher =
        Launcher::new(&workload, Stage::Production, &options.host, &scratch.path().join("boot"))?;

    let (mode, simulated) = (launcher.mode.label(), launcher.mode.is_simulated());
    let step = Step::start(format_args!("Starting the production guest {} ({mode})", folder.name));
    let _lock = folder.claim(simulated)?;
    let state = Scratch::adopt(&folder.path)?;
    let mut loaded = launcher.boot(&folder.name, &container, state.path())?;
    folder.write_handle(loaded.guest.handle())?;
    let job = readiness::start(&mut loaded.agent, Some(main), &checks, settings)
        .map_err(|error| loaded.explain(error))?;
    let registers = Some(loaded.agent.registers()?);
    let record = Enrollment {
        workload: workload.path.clone(),
        image_id: container.image.id,
        simulated,
        ports: loaded.guest.handle().ports.clone(),
        checks,
        stop_signal: container.stop_signal,
        stop_seconds: settings.timeouts.stop.0,
    };
    folder.write_record(&record)?;
    interrupt::check()?;
    state.keep();
    loaded.guest.keep();
    step.finish();

    let health = if job.is_some() { Health::Completed } else { Health::Healthy };
    let status = GuestStatus { registers, ..status::described(&folder, Some(record), health) };
    Ok(status::print(vec![status], options.json)?)
}
