//! `cfxctl release push`, `pull` and `push-drift`

use std::path::Path;

use super::arguments::ReleaseFolder;
use super::status;
use crate::fleet::registry::Registry;
use crate::fleet::{Error, Fleet};
use crate::janitor::Janitor;
use crate::output_folder::OutputFolder;
use crate::pipeline::summary;
use crate::progress;
use crate::workload::file::WorkloadFile;

pub fn push(options: &ReleaseFolder) -> Result<(), Error> {
    with_registry(&options.workload, |_, workload, registry| {
        registry.push(&options.release.clone().unwrap_or_else(|| workload.default_release()))
    })
}

pub fn pull(options: &ReleaseFolder) -> Result<(), Error> {
    with_registry(&options.workload, |_, workload, registry| {
        let folder = options.release.clone().unwrap_or_else(|| workload.default_release());
        let out = OutputFolder::begin(&folder)?;
        let _janitor = Janitor::for_folder(out.path())?;
        let release = registry.pull(out.path())?;
        out.commit()?;
        let simulated = summary::simulation_label(release.simulated);
        let (folder, source) = (folder.display(), release.original_image_id);
        progress::line(format_args!("Wrote {folder}, hardened from {source}{simulated}"));
        Ok(())
    })
}

pub fn push_drift(workload: &Path) -> Result<(), Error> {
    with_registry(workload, |fleet, workload, registry| {
        status::refresh(fleet, &mut fleet.state.guests(Some(&workload.path))?)?;
        progress::line(format_args!(
            "Drift events in {}: {}",
            registry.repository,
            registry.push_drift()?
        ));
        Ok(())
    })
}

fn with_registry(
    path: &Path,
    work: impl FnOnce(&Fleet, &WorkloadFile, Registry) -> Result<(), Error>,
) -> Result<(), Error> {
    let (workload, fleet) = (WorkloadFile::load(path)?, Fleet::of_user()?);
    let registry = Registry::of(&fleet, &workload).ok_or_else(|| Error::NoRegistry(path.into()))?;
    work(&fleet, &workload, registry)
}
