//! `cfxctl verify DIR`, for a release.

use cfx_formats::release::Release;
use cfx_formats::report::Report;

use super::file::WorkloadFile;
use super::release::{self, Problem};
use super::staging::Staging;
use super::trial::{Shipped, Trial};
use super::{Error, original};
use crate::cli::Verify;
use crate::pipeline::stage;
use crate::pipeline::verdict::recheck;
use crate::report::summary;
use crate::system::janitor::Scratch;
use crate::terminal;
use crate::terminal::failure::Failure;
use crate::terminal::progress::Step;

const SIMULATION: &str = "simulated: no SEV-SNP hardware";

/// Uses the workload's present exercises and staging values, which the analysis need not have seen.
pub fn verify(options: &Verify) -> Result<(), Failure> {
    let Verify { folder, secrets, exercising, arguments, .. } = options;
    if *secrets != Default::default() || *exercising != Default::default() || !arguments.is_empty()
    {
        return Err(Error::VerifyOptions.into());
    }
    let release: Release = release::read(folder, Release::FILE_NAME)?;
    let report: Report = release::read(folder, Report::FILE_NAME)?;
    // The project's folder may have moved, with the release in its usual place.
    let beside = folder.with_extension("toml");
    let has_moved = !release.workload.exists() && beside.exists();
    let workload = WorkloadFile::load(if has_moved { &beside } else { &release.workload })?
        .with_timeout(options.timeout);
    let scratch = Scratch::temporary()?;
    let within = |name| scratch.path().join(name);
    let step = Step::start("Checking the release");
    let hardened = release::open_recorded(&workload, &release, folder, &within("hardened"))?;
    step.finish();
    let (original, _) = original::open(&workload, &within("original"))?;
    if original.image.id != release.original_image_id {
        return Err(Error::Release(Problem::Stale(folder.clone())).into());
    }

    let staging = Staging::new(&workload, &options.host, &within("boot"))?;
    let (mut trial, baseline) = Trial::begin(&staging, &original, report.masking)?;
    let checked =
        baseline.check(&mut trial, &Shipped { image: &hardened, modules: &report.modules })?;
    let mut verification = recheck::against(&report, &original.root, checked);
    let simulation = staging.is_simulated().then_some(SIMULATION);
    let label = simulation.map(|it| format!(" [{it}]")).unwrap_or_default();
    let text = summary::of_verification(&format!("{}{label}", report.subject), &verification);
    verification.warnings.extend(simulation.map(String::from));
    terminal::print(&verification, &text, options.json)?;
    stage::conclude(&verification)
}
