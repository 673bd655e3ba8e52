//! What the original image does, and the check of a hardened image against it.

use std::path::Path;

use cfx_analyzer::{Observation, Subject};
use cfx_formats::cost::{Reading, Unit};
use cfx_formats::report::{Comparison, ModuleReport};

use super::Error;
use super::comparison::compare;
use super::container::Container;
use super::exercise::Passed;
use super::release::STORE;
use super::staging::Staging;
use crate::pipeline::rounds::Checked;
use crate::pipeline::verdict::{findings, origins};

pub struct Baseline {
    /// Plainly, and under the analyzer.
    passes: [Passed; 2],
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
    ) -> Result<Checked, Error> {
        let original = self.passes.each_ref().map(|pass| &pass.witnessed[..]);
        let plain = match staging.rehearse("Running the hardened image", hardened) {
            Err(Error::Misbehaved(how)) => {
                let comparison = Comparison { different: vec![how], ..Comparison::default() };
                let verification = findings::verification(&self.observation, None, comparison);
                return Ok(Checked { verification, after: None });
            }
            plain => plain?,
        };
        let observed = staging.observe("Verifying the hardened image", hardened, Subject::Hardened);
        let (verified, mut after) = match observed {
            Err(Error::Misbehaved(how)) => {
                let comparison = compare(original, [&plain.witnessed; 2]);
                let mut verification = findings::verification(&self.observation, None, comparison);
                verification.warnings.push(format!("under the analyzer, {how}"));
                return Ok(Checked { verification, after: None });
            }
            observed => observed?,
        };
        let folder = hardened.folder.join(STORE.trim_start_matches('/'));
        origins::attribute(&mut after, modules, &folder, Path::new(STORE));
        let comparison = compare(original, [&plain.witnessed, &verified.witnessed]);
        let mut verification = findings::verification(&self.observation, Some(&after), comparison);
        verification.cost = self.cost(plain);
        Ok(Checked { verification, after: Some(after) })
    }

    fn cost(&self, hardened: Passed) -> Vec<Reading> {
        let pairs = self.passes[0].durations.iter().zip(hardened.durations);
        Vec::from_iter(pairs.map(|((_, original), (what, hardened))| Reading {
            what,
            unit: Unit::Seconds,
            original: original.as_secs_f64(),
            hardened: hardened.as_secs_f64(),
        }))
    }
}
