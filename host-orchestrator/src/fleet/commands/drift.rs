//! `cfxctl drift --workload FILE`

use std::path::Path;

use cfx_formats::drift::Drift;

use super::status;
use crate::fleet::changes::Earlier;
use crate::fleet::{Error, Fleet};
use crate::report::drift::{places, totals};
use crate::system::interrupt;
use crate::system::janitor::Scratch;
use crate::terminal::{self, progress, quoted};
use crate::workload::file::WorkloadFile;
use crate::workload::{original, release};

/// Lists what the guests have reported, and the newest release does not cover yet.
pub fn show(path: &Path, json: bool) -> Result<(), Error> {
    let workload = WorkloadFile::load(path)?;
    let fleet = Fleet::of_workload(&workload.path)?;
    release::require(&workload, &workload.default_release())?;
    let mut guests = fleet.state.guests(Some(&workload.path))?;
    status::refresh(&fleet, &mut guests)?;
    if guests.is_empty() {
        progress::line("The workload has no guests, so only recorded drift is listed");
    }
    for guest in guests.iter().filter(|it| it.observed.registers.is_none()) {
        progress::line(format_args!("{}: not reached, so its newest drift is unknown", guest.name));
    }
    let mut drift = Drift { modules: fleet.state.drift(&workload.path)?, ..Drift::default() };
    if let Some(newest) = Earlier::newest([workload.default_release()])? {
        newest.set_apart_covered(&mut drift);
    }
    let text = match drift.event_count() {
        _ if json => String::new(),
        0 => "No guest has reported drift that the release does not cover\n".into(),
        _ => format!(
            "{}{} {} cfxctl nightly --workload {}\n",
            named_places(&workload, &drift)?,
            totals(&drift),
            if drift.matters() { "Get a candidate with:" } else { "That is too little for:" },
            quoted(&workload.path)
        ),
    };
    Ok(terminal::print(&drift, &text, json)?)
}

fn named_places(workload: &WorkloadFile, drift: &Drift) -> Result<String, Error> {
    let scratch = Scratch::temporary()?;
    let image = original::unpack(workload, &scratch.path().join("image"))
        .inspect_err(|error| progress::line(format_args!("Functions are not named: {error}")))
        .ok();
    interrupt::check()?;
    Ok(places(drift, image.as_ref().map(|it| &it.root)))
}
