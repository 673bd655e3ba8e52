//! `cfxctl drift --workload FILE`

use std::path::Path;

use cfx_formats::drift::Drift;
use cfx_formats::profile::sha256_hex;

use super::status;
use crate::fleet::changes::Earlier;
use crate::fleet::{Error, Fleet};
use crate::symbols::Names;
use crate::system::interrupt;
use crate::system::janitor::Scratch;
use crate::terminal::{self, progress, quoted};
use crate::workload::file::WorkloadFile;
use crate::workload::{original, release};

/// Lists what the guests have reported, and the newest release does not protect yet.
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
        newest.set_apart_protected(&mut drift);
    }
    let text = match drift.event_count() {
        _ if json => String::new(),
        0 => "No guest has reported drift that the release leaves unprotected\n".into(),
        count => format!(
            "{}Places where unprofiled code loaded masked data, secret or not: {count}. They may leak \
             until you roll out a release that covers them. Add exercises and harden again, or \
             get a candidate with: cfxctl nightly --workload {}\n",
            places(&workload, &drift)?,
            quoted(&workload.path)
        ),
    };
    Ok(terminal::print(&drift, &text, json)?)
}

/// One line for each function. Names come from the image, as far as it still has the same modules.
fn places(workload: &WorkloadFile, drift: &Drift) -> Result<String, Error> {
    let scratch = Scratch::temporary()?;
    let image = original::unpack(workload, &scratch.path().join("image"))
        .inspect_err(|error| progress::line(format_args!("Functions are not named: {error}")))
        .ok();
    interrupt::check()?;
    let mut text = String::new();
    for module in &drift.modules {
        let places = Vec::from_iter(module.addresses.iter().map(|it| (module.path.clone(), *it)));
        let mut names = image.as_ref().map(|it| &it.root).and_then(|root| {
            let is_same = root.read(&module.path).is_ok_and(|it| sha256_hex(&it) == module.sha256);
            is_same.then(|| Names::new(root))
        });
        names.iter_mut().for_each(|names| names.look_up(&places));
        let named = Vec::from_iter(places.iter().map(|place| {
            (names.as_ref().and_then(|names| names.frame(place).function_name()), place.1)
        }));
        for alike in named.chunk_by(|one, next| one.0.is_some() && one.0 == next.0) {
            let [(function, address), others @ ..] = alike else { continue };
            text += &format!("{}+{address:#x}", module.path.display());
            text.extend(function.iter().map(|name| format!(" in {name}")));
            text.extend((!others.is_empty()).then(|| format!(" and {} more", others.len())));
            text.push('\n');
        }
    }
    Ok(text)
}
