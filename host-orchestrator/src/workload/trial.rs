//! The runs behind a workload's verdict, each in a staging guest.

use std::path::Path;

use cfx_analyzer::{Observation, Subject};
use cfx_formats::cost::{Reading, Unit};
use cfx_formats::report::{Comparison, ModuleReport};
use cfx_formats::settings::{Channels, Masking};

use super::Error;
use super::container::Container;
use super::exercise::Passed;
use super::release::STORE;
use super::staging::Staging;
use super::witnessed::compare;
use crate::pipeline::stage::{Baseline, Stage, Tried};
use crate::pipeline::verdict::origins;
use crate::terminal::failure::Failure;

pub struct Trial<'a> {
    staging: &'a Staging<'a>,
    original: &'a Container,
    /// The first is a plain one.
    channels: Channels,
    originals: Vec<Passed>,
}

pub struct Shipped<'a> {
    pub image: &'a Container,
    pub modules: &'a [ModuleReport],
}

impl<'a> Trial<'a> {
    pub fn begin(
        staging: &'a Staging<'a>,
        original: &'a Container,
        masking: Masking,
    ) -> Result<(Self, Baseline), Failure> {
        let mut trial =
            Self { staging, original, channels: masking.channels, originals: Vec::new() };
        let environment = original.environment.clone();
        let baseline =
            Baseline::take(&mut trial, &original.root, environment, masking.mask_everything)?;
        let Observation { unread_secrets, profile, .. } = &baseline.observation;
        if !unread_secrets.is_empty() {
            return Err(Error::UnreadSecret(unread_secrets.join(", ")).into());
        }
        if !profile.modules.iter().any(|module| module.program_held_secrets) {
            return Err(Error::NoSecret.into());
        }
        Ok((trial, baseline))
    }
}

impl Stage for Trial<'_> {
    type Hardened<'a> = Shipped<'a>;
    /// Plainly, and under the analyzer if that worked.
    type Run = Vec<Passed>;

    fn observe_original(&mut self, suspects: &[String]) -> Result<Observation, Failure> {
        self.repeat_original()?;
        let (title, subject) = ("Analysing the original", Subject::Original);
        let observed =
            tried(self.staging.observe(title, self.original, suspects, (subject, self.channels)))?;
        let (analysed, observation) =
            observed.map_err(|how| Error::Misbehaved(format!("under the analyzer, {how}")))?;
        self.originals.push(analysed);
        Ok(observation)
    }

    fn repeat_original(&mut self) -> Result<(), Failure> {
        self.originals.push(self.staging.rehearse("Running the original", self.original)?);
        Ok(())
    }

    fn run_hardened(&mut self, shipped: &Shipped) -> Tried<Vec<Passed>> {
        tried(self.staging.rehearse("Running the hardened image", shipped.image).map(|it| vec![it]))
    }

    fn observe_hardened(&mut self, shipped: &Shipped, run: &mut Vec<Passed>) -> Tried<Observation> {
        let (title, subject) = ("Verifying the hardened image", Subject::Hardened);
        let observed =
            tried(self.staging.observe(title, shipped.image, &[], (subject, self.channels)))?;
        Ok(observed.map(|(passed, mut after)| {
            run.push(passed);
            let folder = shipped.image.folder.join(STORE.trim_start_matches('/'));
            origins::attribute(&mut after, shipped.modules, &folder, Path::new(STORE));
            after
        }))
    }

    /// No guest outlives its pass.
    fn tidy_up(&mut self) -> Result<(), Failure> {
        Ok(())
    }

    fn compare(&self, run: &Vec<Passed>) -> (Comparison, usize) {
        let [original, hardened] = [&self.originals, run]
            .map(|passes| Vec::from_iter(passes.iter().map(|pass| &pass.witnessed[..])));
        (compare(&original, &hardened), original.len())
    }

    fn cost(&self, run: &Vec<Passed>) -> Vec<Reading> {
        let pairs = self.originals[0].durations.iter().zip(&run[0].durations);
        Vec::from_iter(pairs.map(|((_, original), (what, hardened))| Reading {
            what: what.clone(),
            unit: Unit::Seconds,
            original: original.as_secs_f64(),
            hardened: hardened.as_secs_f64(),
        }))
    }
}

fn tried<T>(result: Result<T, Error>) -> Tried<T> {
    match result {
        Err(Error::Misbehaved(how)) => Ok(Err(how)),
        result => Ok(Ok(result?)),
    }
}
