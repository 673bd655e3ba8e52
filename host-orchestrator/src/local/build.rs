//! From the analysis of a command to verified files in a folder.

use std::path::{Path, PathBuf};
use std::{env, slice};

use cfx_formats::profile::Profile;
use cfx_formats::settings::Masking;
use cfx_formats::tolerance::Tolerance;

use super::secrets;
use super::trial::{Shipped, Trial};
use crate::pipeline::drift::Events;
use crate::pipeline::plan::Plan;
use crate::pipeline::plan::linking::{Linker, Process};
use crate::pipeline::plan::refusals;
use crate::pipeline::rewrite::cache::Cache;
use crate::pipeline::rewrite::store::{Job, Store};
use crate::pipeline::rounds::{Finished, Rounds};
use crate::terminal::failure::Failure;

pub struct Build<'a> {
    pub linker: &'a Linker,
    pub process: &'a Process,
    pub masking: Masking,
    pub tolerance: &'a Tolerance,
    pub earlier: Vec<Profile>,
    pub modules: &'a [PathBuf],
    pub drift: &'a [Events],
    pub cache: Option<&'a Cache>,
    /// Absolute, and free of symbolic links.
    pub folder: &'a Path,
}

impl Build<'_> {
    pub fn run(self, trial: &mut Trial) -> Result<Finished, Failure> {
        let Self { linker, process, masking, tolerance, earlier, modules, drift, cache, folder } =
            self;
        let before = trial.observe_original()?;
        if !before.unread_secrets.is_empty() {
            return Err(secrets::Error::NeverRead(before.unread_secrets.join(", ")).into());
        }
        refusals::after_analysis(linker.root(), &before, &|name| env::var(name).ok())?;
        let (rounds, mut profile) =
            Rounds::begin(linker.root(), &before, earlier, masking, tolerance)?;
        let plan = &Plan::new(linker, slice::from_ref(process), &profile, modules)?;
        drift.iter().try_for_each(|events| events.add_to(&mut profile, plan))?;
        rounds.run(profile, |profile, last| {
            let job = Job { plan, profile, masking: &masking, folder, seen_as: None, cache, last };
            let store = Store::write(&job)?;
            let launcher = &store.launchers[&process.program.path];
            let shipped = Shipped { folder, launcher, modules: &store.modules };
            let checked = trial.verify(&before, &shipped)?;
            refusals::after_trial(&before, &store.modules, &checked.verification)?;
            Ok((store, checked))
        })
    }
}
