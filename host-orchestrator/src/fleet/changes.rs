//! What has changed since a workload was last hardened.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use cfx_formats::drift::{Drift, ModuleDrift};
use cfx_formats::profile::Profile;
use cfx_formats::release::Release;
use cfx_formats::report::Report;
use cfx_formats::settings::{Masking, Optimize};
use cfx_formats::tolerance::Tolerance;

use super::revision::Revision;
use super::state::GuestRecord;
use super::{Error, Fleet};
use crate::report::drift::totals;
use crate::system::janitor::Scratch;
use crate::terminal::progress::Step;
use crate::workload::file::WorkloadFile;
use crate::workload::{PROFILE, release};

pub struct Earlier {
    pub folder: PathBuf,
    release: Release,
    pub report: Report,
    profile: Profile,
}

impl Earlier {
    /// Of the folders that hold a release, the one that was written last.
    pub fn newest(folders: impl IntoIterator<Item = PathBuf>) -> Result<Option<Self>, Error> {
        let written = |folder: PathBuf| {
            Some((fs::metadata(folder.join(Release::FILE_NAME)).ok()?.modified().ok()?, folder))
        };
        let Some((_, folder)) = folders.into_iter().filter_map(written).max() else {
            return Ok(None);
        };
        Ok(Some(Self {
            release: release::read(&folder, Release::FILE_NAME)?,
            report: release::read(&folder, Report::FILE_NAME)?,
            profile: release::read(&folder, PROFILE)?,
            folder,
        }))
    }

    /// Cuts `drift` down to the places in the release's own modules that it does not cover, and adds
    /// as `protected` those that it covers because they have drifted.
    pub fn set_apart_covered(&self, drift: &mut Drift) {
        drift
            .modules
            .retain(|it| self.report.modules.iter().any(|module| module.sha256 == it.sha256));
        for module in &self.profile.modules {
            for events in drift.modules.iter_mut().filter(|it| it.sha256 == module.sha256) {
                let ModuleDrift { addresses, instructions, .. } = events;
                // Without optimized code all is slow, and only a dependence can leave a channel open.
                let can_gain = |at: &u64| match instructions.contains_key(at) {
                    true => self.report.masking.optimize != Optimize::None,
                    false => !module.sites.contains_key(at) || module.dependences.contains_key(at),
                };
                addresses.retain(|at| !module.drift.contains(at) && can_gain(at));
                instructions.retain(|at, _| addresses.contains(at));
            }
            let is_it =
                |it: &&mut ModuleDrift| it.sha256 == module.sha256 && it.path == module.path;
            match drift.modules.iter_mut().find(is_it) {
                Some(events) => events.protected = module.drift.clone(),
                None => drift.modules.push(ModuleDrift {
                    path: module.path.clone(),
                    sha256: module.sha256.clone(),
                    protected: module.drift.clone(),
                    ..ModuleDrift::default()
                }),
            }
        }
        drift.modules.retain(|it| !it.addresses.is_empty() || !it.protected.is_empty());
    }

    /// The reasons to analyse again. `drift` is left as [`Self::set_apart_covered`] leaves it.
    pub fn changes(
        &self,
        workload: &WorkloadFile,
        drift: &mut Drift,
    ) -> Result<Vec<String>, Error> {
        let step = Step::start("Looking for a newer image");
        let image = workload.open_image(&Scratch::temporary()?.path().join("image"))?.id;
        step.finish();
        self.set_apart_covered(drift);
        let earlier = &self.release;
        let reasons = [
            (image != earlier.original_image_id, format!("the image is now {image}")),
            (
                workload.settings_sha256() != earlier.settings_sha256,
                "its settings have changed".into(),
            ),
            (
                workload.exercises_sha256()? != earlier.exercises_sha256,
                "its exercises have changed".into(),
            ),
            (release::cfx_sha256()? != earlier.cfx_sha256, "cfx has changed".into()),
            (drift.matters(), format!("production has drifted. {}", totals(drift))),
        ];
        Ok(reasons.into_iter().filter_map(|(applies, reason)| applies.then_some(reason)).collect())
    }

    pub fn runs_on(&self, fleet: &Fleet, guests: &[GuestRecord]) -> Result<bool, Error> {
        for number in BTreeSet::from_iter(guests.iter().map(|guest| guest.revision)) {
            let revision = number.map(|number| Revision::load(fleet, number)).transpose()?;
            if revision.is_none_or(|it| it.manifest.image_id != self.release.image_id) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Options of `harden` may have overridden the workload's masking. They hold until its settings change.
    pub fn masking(&self, workload: &WorkloadFile) -> (Masking, Tolerance) {
        match workload.settings_sha256() == self.release.settings_sha256 {
            true => (self.report.masking, self.report.leakage.tolerance.clone()),
            false => (workload.settings.masking(), workload.settings.tolerance()),
        }
    }
}
