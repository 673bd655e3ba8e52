//! `cfxctl release push`, `pull` and `push-drift`

use std::path::Path;

use cfx_formats::receipts::{PushedDrift, Transfer};
use cfx_formats::release::Release;
use cfx_formats::report::Report;

use super::arguments::ReleaseFolder;
use super::status;
use crate::fleet::registry::Registry;
use crate::fleet::{Error, Fleet};
use crate::report;
use crate::system::janitor::Janitor;
use crate::system::output_folder::OutputFolder;
use crate::terminal;
use crate::workload::file::WorkloadFile;
use crate::workload::release;

pub fn push(options: &ReleaseFolder) -> Result<(), Error> {
    with_registry(&options.workload, |fleet, workload, registry| {
        let folder = options.release.clone().unwrap_or_else(|| workload.default_release());
        registry.push(&folder)?;
        fleet.state.note(format_args!("pushed {} to {}", folder.display(), registry.repository))?;
        let release = release::read(&folder, Release::FILE_NAME)?;
        announce(
            "Pushed",
            &Transfer { repository: registry.repository.into(), folder, release },
            options,
        )
    })
}

pub fn pull(options: &ReleaseFolder) -> Result<(), Error> {
    with_registry(&options.workload, |_, workload, registry| {
        let folder = options.release.clone().unwrap_or_else(|| workload.default_release());
        let out = OutputFolder::begin(&folder)?;
        let _janitor = Janitor::for_folder(out.path())?;
        let release = registry.pull(out.path())?;
        report::write_page(&out, &release::read(out.path(), Report::FILE_NAME)?)?;
        out.commit()?;
        announce(
            "Wrote",
            &Transfer { repository: registry.repository.into(), folder, release },
            options,
        )
    })
}

fn announce(verb: &str, transfer: &Transfer, options: &ReleaseFolder) -> Result<(), Error> {
    let simulated = terminal::simulation_label(transfer.release.simulated);
    let (folder, source) = (transfer.folder.display(), &transfer.release.original_image_id);
    let text = format!("{verb} {folder}, hardened from {source}{simulated}\n");
    Ok(terminal::print(transfer, &text, options.json)?)
}

pub fn push_drift(workload: &Path, json: bool) -> Result<(), Error> {
    with_registry(workload, |fleet, workload, registry| {
        status::refresh(fleet, &mut fleet.state.guests(Some(&workload.path))?)?;
        let (repository, events) = (registry.repository.to_owned(), registry.push_drift()?);
        let text = format!("Drift events in {repository}: {events}\n");
        Ok(terminal::print(&PushedDrift { repository, events }, &text, json)?)
    })
}

fn with_registry(
    path: &Path,
    work: impl FnOnce(&Fleet, &WorkloadFile, Registry) -> Result<(), Error>,
) -> Result<(), Error> {
    let workload = WorkloadFile::load(path)?;
    let fleet = Fleet::of_workload(&workload.path)?;
    let registry = Registry::of(&fleet, &workload).ok_or_else(|| Error::NoRegistry(path.into()))?;
    work(&fleet, &workload, registry)
}
