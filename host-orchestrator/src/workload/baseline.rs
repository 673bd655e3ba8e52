//! What the original image does, and the check of a hardened image against it.

use std::path::Path;

use cfx_analyzer::{Observation, Subject};
use cfx_formats::report::{Comparison, ModuleReport, Verification};

use super::Error;
use super::compare::{Witnessed, compare};
use super::container::Container;
use super::release::STORE;
use super::staging::Staging;
use crate::pipeline::findings;

pub struct Baseline {
    /// Plainly, and under the analyzer.
    passes: [Vec<Witnessed>; 2],
    pub observation: Observation,
}

impl Baseline {
    pub fn take(staging: &Staging, original: &Container) -> Result<Self, Error> {
        let plain = staging.rehearse("Running the original", original)?;
        let (analysed, observation) = staging
            .observe("Analysing the original", original, Subject::Original)
            .map_err(|error| match error {
                Error::Misbehaved(how) => Error::Misbehaved(format!("under the analyzer, {how}")),
                other => other,
            })?;
        if !observation.unread_secrets.is_empty() {
            return Err(Error::UnreadSecret(observation.unread_secrets.join(", ")));
        }
        if !observation.profile.modules.iter().any(|module| module.program_held_secrets) {
            return Err(Error::NoSecret);
        }
        Ok(Self { passes: [plain, analysed], observation })
    }

    pub fn verify(
        &self,
        staging: &Staging,
        hardened: &Container,
        modules: &[ModuleReport],
    ) -> Result<Verification, Error> {
        let passes = staging.rehearse("Running the hardened image", hardened).and_then(|plain| {
            Ok((
                plain,
                staging.observe("Verifying the hardened image", hardened, Subject::Hardened)?,
            ))
        });
        let (after, comparison) = match passes {
            Ok((plain, (verified, mut after))) => {
                let folder = hardened.folder.join(STORE.trim_start_matches('/'));
                findings::attribute(&mut after.repeats, modules, &folder, Path::new(STORE));
                let original = self.passes.each_ref().map(Vec::as_slice);
                (Some(after), compare(original, [&plain, &verified]))
            }
            Err(Error::Misbehaved(how)) => {
                (None, Comparison { different: vec![how], ..Comparison::default() })
            }
            Err(error) => return Err(error),
        };
        Ok(findings::verification(&self.observation, after.as_ref(), comparison))
    }
}
