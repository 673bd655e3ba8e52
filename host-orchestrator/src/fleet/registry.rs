//! A workload's releases and drift in an OCI repository, for jobs that keep no state.
//!
//! The registry is not trusted: all that is read from it is signed by the operator or by the
//! operator's jobs, or named by a digest that is.

use std::fs;
use std::path::Path;

use cfx_channel::keys;
use cfx_formats::deployment::{Publication, Signed};
use cfx_formats::document::Document;
use cfx_formats::drift::Drift;
use cfx_formats::release::Release;
use cfx_formats::report::Report;

use super::{Error, Fleet};
use crate::oci;
use crate::system::janitor::Scratch;
use crate::terminal::progress::{self, Step};
use crate::workload::file::WorkloadFile;
use crate::workload::{PROFILE, release};

const RELEASE_TAG: &str = "release";
const DRIFT_TAG: &str = "drift";

pub struct Registry<'a> {
    fleet: &'a Fleet,
    workload: &'a WorkloadFile,
    pub repository: &'a str,
}

impl<'a> Registry<'a> {
    pub fn of(fleet: &'a Fleet, workload: &'a WorkloadFile) -> Option<Self> {
        let repository = workload.settings.rollout.registry.as_deref()?;
        Some(Self { fleet, workload, repository: repository.trim_start_matches("docker://") })
    }

    /// The image goes first, so that the tag never names one that is missing.
    pub fn push(&self, folder: &Path) -> Result<(), Error> {
        let step = Step::start(format_args!("Pushing the release to {}", self.repository));
        let scratch = Scratch::temporary()?;
        let image =
            release::open_protected(self.workload, folder, &scratch.path().join("image"))?.image;
        if release::read::<Release>(folder, Release::FILE_NAME)?.simulated
            && self.has_real_release()?
        {
            return Err(Error::Unfit(format!(
                "this release is simulated, and would replace one in {} that real guests can run; stage \
                 it on SEV-SNP, or name another repository in rollout.registry",
                self.repository
            )));
        }
        let reference = self.image_reference(&image.id);
        let digest = oci::push(&folder.join(Release::IMAGE_FOLDER), &reference)
            .map_err(failed(&reference))?;
        let sign = |statement: &serde_json::Value| self.fleet.key().sign_json(statement);
        oci::push_signature(self.repository, &digest, sign, Scratch::temporary()?.path())
            .map_err(failed(&reference))?;
        let read =
            |name| fs::read_to_string(folder.join(name)).map_err(Error::at(&folder.join(name)));
        let (release, report) = (read(Release::FILE_NAME)?, read(Report::FILE_NAME)?);
        self.put(RELEASE_TAG, &Publication { release, report, profile: read(PROFILE)? })?;
        step.finish();
        Ok(())
    }

    fn has_real_release(&self) -> Result<bool, Error> {
        match self.get(RELEASE_TAG) {
            Ok(Some(Publication { release, .. })) => {
                Ok(!Release::from_json(release.as_bytes())?.simulated)
            }
            // What is refused, as after a new key, is of use to no guest.
            Ok(None) | Err(Error::Failed(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Writes the newest release's records into `folder`. Returns nothing if there is none.
    pub fn pull_records(&self, folder: &Path) -> Result<Option<Release>, Error> {
        let published = self.get(RELEASE_TAG).map_err(|error| match error {
            Error::Failed(refusal) => Error::Failed(format!(
                "{refusal}; after `cfxctl key rotate`, run `cfxctl release push` and `cfxctl key for-job` again"
            )),
            other => other,
        });
        let Some(Publication { release, report, profile }) = published? else { return Ok(None) };
        let workload = self.workload.path.clone();
        let release = Release { workload, ..Release::from_json(release.as_bytes())? };
        let files = [
            (Release::FILE_NAME, release.to_json()?),
            (Report::FILE_NAME, report.into()),
            (PROFILE, profile.into()),
        ];
        for (name, contents) in files {
            fs::write(folder.join(name), contents).map_err(Error::at(&folder.join(name)))?;
        }
        Ok(Some(release))
    }

    /// Makes `folder` a whole release, and checks that it is this workload's.
    pub fn pull(&self, folder: &Path) -> Result<Release, Error> {
        let step = Step::start(format_args!("Pulling the release from {}", self.repository));
        let release = self.pull_records(folder)?.ok_or_else(|| Error::Unpublished {
            repository: self.repository.into(),
            workload: self.workload.path.clone(),
        })?;
        let reference = self.image_reference(&release.image_id);
        oci::fetch(&reference, &folder.join(Release::IMAGE_FOLDER)).map_err(failed(&reference))?;
        release::open_protected(
            self.workload,
            folder,
            &Scratch::temporary()?.path().join("image"),
        )?;
        step.finish();
        Ok(release)
    }

    /// Adds the registry's drift to this machine's records. What is refused, as after a new key, counts as
    /// none: the registry could as well withhold it, and whoever pushed it has it still.
    pub fn pull_drift(&self) -> Result<(), Error> {
        let drift: Drift = match self.get(DRIFT_TAG) {
            Err(Error::Failed(refusal)) => {
                progress::line(format_args!("{refusal}; its drift is left out"));
                Drift::default()
            }
            found => found?.unwrap_or_default(),
        };
        self.fleet.state.add_drift(&self.workload.path, &drift)
    }

    /// Returns how many events the registry now has. What other machines have pushed stays.
    pub fn push_drift(&self) -> Result<usize, Error> {
        self.pull_drift()?;
        let drift =
            Drift { modules: self.fleet.state.drift(&self.workload.path)?, ..Drift::default() };
        self.put(DRIFT_TAG, &drift).map(|()| drift.event_count())
    }

    fn image_reference(&self, id: &str) -> String {
        format!("{}:{}", self.repository, id.replace(':', "-"))
    }

    fn put(&self, tag: &str, document: &impl Document) -> Result<(), Error> {
        let (reference, signed) =
            (format!("{}:{tag}", self.repository), self.fleet.key().sign(document)?);
        oci::push_note(&reference, &signed.to_json()?, Scratch::temporary()?.path())
            .map_err(failed(&reference))
    }

    fn get<D: Document>(&self, tag: &str) -> Result<Option<D>, Error> {
        let reference = format!("{}:{tag}", self.repository);
        let note = oci::fetch_note(&reference, Scratch::temporary()?.path())
            .map_err(failed(&reference))?;
        let Some(json) = note else { return Ok(None) };
        let (signed, partner) = (Signed::from_json(&json)?, self.fleet.keys.partner()?);
        let opened = match self.fleet.key().public().open(&signed) {
            Err(keys::Error::Unsigned(_)) => partner.open(&signed),
            own => own,
        };
        opened.map(Some).map_err(|cause| Error::Failed(format!("{reference} is refused: {cause}")))
    }
}

fn failed(reference: &str) -> impl FnOnce(oci::Error) -> Error {
    let name = reference.to_owned();
    |cause| crate::workload::Error::Image { name, cause }.into()
}
