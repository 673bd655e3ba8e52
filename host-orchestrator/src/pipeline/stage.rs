//! The runs behind a verdict, and their order, wherever they take place.

use std::path::PathBuf;

use cfx_analyzer::Observation;
use cfx_formats::cost::Reading;
use cfx_formats::report::{Comparison, Verdict, Verification};

use super::rounds::Checked;
use super::verdict::{findings, suspects};
use crate::report::summary;
use crate::system::root::Root;
use crate::terminal::failure::Failure;
use crate::terminal::progress::{self, Step};

/// Runs of the original that have to agree before an output counts as different.
pub const RUNS_TO_CONFIRM: usize = 5;

/// The inner error says how the program itself failed.
pub type Tried<T> = Result<Result<T, String>, Failure>;

/// This machine, or staging guests.
pub trait Stage {
    type Hardened<'a>;
    /// All that a run of the hardened program gave.
    type Run;

    /// Runs the original as it is, then under the analyzer, which also watches the `suspects`.
    fn observe_original(&mut self, suspects: &[String]) -> Result<Observation, Failure>;

    fn repeat_original(&mut self) -> Result<(), Failure>;

    fn run_hardened(&mut self, hardened: &Self::Hardened<'_>) -> Tried<Self::Run>;

    /// The observation is in the terms of the original files.
    fn observe_hardened(
        &mut self,
        hardened: &Self::Hardened<'_>,
        run: &mut Self::Run,
    ) -> Tried<Observation>;

    /// Called when the hardened program has had its last run.
    fn tidy_up(&mut self) -> Result<(), Failure>;

    /// Against all runs of the original so far, and how many those are.
    fn compare(&self, run: &Self::Run) -> (Comparison, usize);

    fn cost(&self, run: &Self::Run) -> Vec<Reading>;
}

/// What the original does.
#[derive(Default)]
pub struct Baseline {
    pub observation: Observation,
    /// The files that it read as public, and that look like keys.
    pub suspect_files: Vec<PathBuf>,
    /// Whether protection rests on naming the secrets.
    needs_names: bool,
}

impl Baseline {
    /// `root` has the original's files, and `environment` its public variables.
    pub fn take(
        stage: &mut impl Stage,
        root: &Root,
        environment: impl IntoIterator<Item = (String, String)>,
        masks_everything: bool,
    ) -> Result<Self, Failure> {
        let observation = stage.observe_original(&suspects::variables(environment))?;
        let files = observation.public_files.iter().filter(|it| suspects::is_key_file(root, it));
        Ok(Self {
            suspect_files: files.cloned().collect(),
            observation,
            needs_names: !masks_everything,
        })
    }

    pub fn unnamed_secrets(&self) -> Vec<String> {
        if !self.needs_names || !self.observation.has_only_randomness {
            return Vec::new();
        }
        let files = self.suspect_files.iter().map(|file| format!("file {}", file.display()));
        files
            .chain(self.observation.read_suspects.iter().map(|it| format!("variable {it}")))
            .collect()
    }

    /// Runs the hardened program as it is, then under the analyzer.
    pub fn check<S: Stage>(
        &self,
        stage: &mut S,
        hardened: &S::Hardened<'_>,
    ) -> Result<Checked, Failure> {
        let mut run = match stage.run_hardened(hardened)? {
            Ok(run) => run,
            Err(how) => {
                stage.tidy_up()?;
                let output = Comparison { different: vec![how], ..Comparison::default() };
                let verification = findings::verification(self, None, output);
                return Ok(Checked { verification, after: None });
            }
        };
        let (after, failure) = match stage.observe_hardened(hardened, &mut run)? {
            Ok(after) => (Some(after), None),
            Err(how) => (None, Some(format!("under the analyzer, {how}"))),
        };
        failure.iter().for_each(progress::line);
        let step = Step::start("Comparing with the original");
        stage.tidy_up()?;
        let output = loop {
            match stage.compare(&run) {
                (output, ..RUNS_TO_CONFIRM) if !output.different.is_empty() => {
                    stage.repeat_original()?
                }
                (output, _) => break output,
            }
        };
        step.finish();
        let mut verification = findings::verification(self, after.as_ref(), output);
        verification.warnings.extend(failure);
        verification.cost = stage.cost(&run);
        Ok(Checked { verification, after })
    }
}

/// How `verify` ends. What proves nothing is refused, and what proves a fault has failed.
pub fn conclude(verification: &Verification) -> Result<(), Failure> {
    let verdict = summary::verdict(verification);
    match verification.verdict {
        Verdict::Protected => Ok(()),
        Verdict::Unobserved | Verdict::NoSecret => Err(Failure::refused(verdict)),
        Verdict::Leaks | Verdict::Reopened | Verdict::Differs => {
            Err(Failure::check_failed(verdict))
        }
    }
}
