//! From the analysis of an original to verified files in a folder.

use std::path::{Path, PathBuf};

use cfx_formats::profile::Profile;
use cfx_formats::settings::{Masking, Secrets};
use cfx_formats::tolerance::Tolerance;
use cfx_rewriter::{PublicInput, Sources};

use super::drift::Events;
use super::plan::linking::{Linker, Process};
use super::plan::{Plan, refusals};
use super::rewrite::cache::Cache;
use super::rewrite::store::{Job, Store};
use super::rounds::{Checked, Finished, Rounds};
use super::stage::Baseline;
use crate::terminal::failure::Failure;

pub struct Build<'a> {
    pub linker: &'a Linker,
    pub masking: Masking,
    pub tolerance: &'a Tolerance,
    pub earlier: Vec<Profile>,
    pub modules: &'a [PathBuf],
    pub drift: &'a [Events],
    pub cache: Option<&'a Cache>,
    /// Absolute, and free of symbolic links.
    pub folder: &'a Path,
}

/// What differs between a program on this machine and an image.
pub struct Subject<'a> {
    /// Those that the build fails without. Other programs that ran are hardened if they can be.
    pub programs: &'a [Process],
    pub secrets: &'a Secrets,
    /// Absent where secrets have fixed paths.
    pub only_public: Option<PublicInput>,
    /// As in [`Job`].
    pub seen_as: Option<&'a Path>,
    pub environment: &'a dyn Fn(&str) -> Option<String>,
}

impl Build<'_> {
    /// `check` verifies the files of a store.
    pub fn run(
        self,
        subject: Subject,
        baseline: &Baseline,
        mut check: impl FnMut(&Store) -> Result<Checked, Failure>,
    ) -> Result<Finished, Failure> {
        let Self { linker, masking, tolerance, earlier, modules, drift, cache, folder } = self;
        let (before, seen_as) = (&baseline.observation, subject.seen_as);
        refusals::after_analysis(linker.root(), before, subject.environment)?;
        let (rounds, mut profile) =
            Rounds::begin(linker.root(), before, earlier, masking, tolerance)?;
        let plan = &Plan::new(linker, subject.programs, &profile, modules)?;
        drift.iter().try_for_each(|events| events.add_to(&mut profile, plan))?;
        let Secrets { files, sockets, descriptors, variables, randomness } =
            subject.secrets.clone();
        let only_public = subject.only_public;
        let sources = &Sources { files, sockets, descriptors, variables, randomness, only_public };
        rounds.run(profile, |profile, last| {
            let masking = &masking;
            let job = Job { plan, profile, masking, sources, folder, seen_as, cache, last };
            let store = Store::write(&job)?;
            let checked = check(&store)?;
            refusals::after_trial(before, &store.modules, &checked.verification)?;
            Ok((store, checked))
        })
    }
}
