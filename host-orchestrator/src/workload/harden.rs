//! `cfxctl harden --workload FILE`

use std::path::Path;

use cfx_analyzer::{Observation, Subject};
use cfx_formats::release::Release;
use cfx_formats::report::{Comparison, OpenItem, OpenKind, Report, Verdict, Verification};
use cfx_formats::workload::{Action, Seconds};

use super::compare::{Witnessed, compare};
use super::container::{Container, overridden};
use super::file::{Stage, WorkloadFile};
use super::launch::Launcher;
use super::release::{self, STORE};
use super::staging::Staging;
use super::{Error, readiness, selection};
use crate::cli::Harden;
use crate::failure::Failure;
use crate::guest::SIMULATED;
use crate::janitor::{Janitor, Scratch};
use crate::output_folder::OutputFolder;
use crate::pipeline::linking::Linker;
use crate::pipeline::store::{Job, Store};
use crate::pipeline::{findings, summary};
use crate::progress::Step;

const PROFILE: &str = "profile.json";

/// What the original did: plainly, and under the analyzer.
struct Baseline {
    passes: [Vec<Witnessed>; 2],
    observation: Observation,
}

pub fn harden(path: &Path, options: &Harden) -> Result<(), Failure> {
    let mut workload = WorkloadFile::load(path)?;
    if let Some(seconds) = options.timeout {
        let timeouts = &mut workload.settings.timeouts;
        [timeouts.ready, timeouts.exercise] = [Seconds(seconds.try_into().unwrap_or(u32::MAX)); 2];
    }
    let masking = options.masking.over(workload.settings.masking());
    let output = OutputFolder::begin(options.out.as_ref().unwrap_or(&workload.default_release()))?;
    let _janitor = Janitor::for_folder(output.path())?;
    let scratch = Scratch::temporary()?;
    let within = |name| scratch.path().join(name);

    let original = open_original(&workload, &within("original"))?;
    let library_path = original.environment.get("LD_LIBRARY_PATH");
    let linker = Linker::new(original.root.clone(), library_path.map(String::as_str));
    preflight(&workload, &original, &linker)?;
    let launcher = Launcher::new(&workload, Stage::Staging, &within("boot"))?;
    let staging = Staging { launcher, level: masking.level };
    let baseline = analyse(&staging, &original)?;

    let (profile, folder) = (&baseline.observation.profile, within("store"));
    let plan = selection::plan(&linker, profile, &masking)?;
    let seen_as = Some(Path::new(STORE));
    let mut store =
        Store::write(&Job { plan: &plan, profile, masking: &masking, folder: &folder, seen_as })?;
    store.open.extend(secrets_in_image(&workload, &original));
    let step = Step::start("Writing the hardened image");
    release::write_image(&original, &store, &folder, output.path())?;
    let hardened = release::open_image(output.path(), &within("hardened"))?;
    step.finish();

    let verification = verify(&staging, &hardened, &baseline, &store, &folder)?;
    let release = Release {
        image_id: hardened.image.id,
        original_image_id: original.image.id,
        settings_sha256: workload.settings_sha256(),
        verdict: verification.verdict,
        simulated: SIMULATED,
    };
    let report =
        findings::report(path.display().to_string(), SIMULATED, masking, store, verification);
    output.write_document(PROFILE, profile)?;
    output.write_document(Release::FILE_NAME, &release)?;
    output.write_document(Report::FILE_NAME, &report)?;
    let destination = output.destination().to_owned();
    output.commit()?;
    conclude(&report, &destination, options.json)
}

fn open_original(workload: &WorkloadFile, scratch: &Path) -> Result<Container, Error> {
    let step = Step::start(format_args!("Reading the image {}", workload.settings.image));
    let image = workload.open_image(scratch)?;
    if image.tree.node(Path::new(STORE)).is_some() {
        return Err(Error::AlreadyHardened);
    }
    let run = overridden(image.run_config(), &workload.settings);
    let container = Container::new(image, run, scratch.join("root"))?;
    step.finish();
    Ok(container)
}

/// Refuses, before any guest boots, a command that the image cannot run or cfx cannot harden.
fn preflight(
    workload: &WorkloadFile,
    container: &Container,
    linker: &Linker,
) -> Result<(), Failure> {
    let settings = &workload.settings;
    let mut watched = Vec::from_iter(container.command());
    let has_command = !watched.is_empty();
    for exercise in &settings.exercises {
        match &exercise.action {
            Action::Run(command) => watched.push(command.clone()),
            Action::Client(command) => drop(container.process(command)?),
            Action::Host(_) | Action::Port(_) => {}
        }
    }
    if watched.is_empty() || settings.is_server() && !has_command {
        return Err(Error::NoCommand.into());
    }
    readiness::checks(settings, container)?;
    for command in &watched {
        linker.preflight(&container.process(command)?.executable)?;
    }
    Ok(())
}

fn analyse(staging: &Staging, original: &Container) -> Result<Baseline, Error> {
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
    Ok(Baseline { passes: [plain, analysed], observation })
}

fn verify(
    staging: &Staging,
    hardened: &Container,
    baseline: &Baseline,
    store: &Store,
    store_folder: &Path,
) -> Result<Verification, Error> {
    let passes = staging.rehearse("Running the hardened image", hardened).and_then(|plain| {
        Ok((plain, staging.observe("Verifying the hardened image", hardened, Subject::Hardened)?))
    });
    let (after, comparison) = match passes {
        Ok((plain, (verified, mut after))) => {
            findings::attribute(&mut after.repeats, &store.modules, store_folder, Path::new(STORE));
            let original = baseline.passes.each_ref().map(Vec::as_slice);
            (Some(after), compare(original, [&plain, &verified]))
        }
        Err(Error::Misbehaved(how)) => {
            (None, Comparison { different: vec![how], ..Comparison::default() })
        }
        Err(error) => return Err(error),
    };
    Ok(findings::verification(&baseline.observation, after.as_ref(), comparison))
}

fn secrets_in_image(workload: &WorkloadFile, container: &Container) -> Vec<OpenItem> {
    let unmounted = workload.settings.secrets.files.iter().filter(|file| file.staging.is_none());
    let baked = unmounted.map(|file| &file.path.0).filter(|it| container.root.open(it).is_ok());
    let item = |path: &Path| {
        let detail = format!("the secret {} is in the image, which the host reads", path.display());
        OpenKind::ExposedSecret.item(detail)
    };
    baked.map(|path| item(path)).collect()
}

fn conclude(report: &Report, folder: &Path, json: bool) -> Result<(), Failure> {
    let (image, details) = (folder.join(Release::IMAGE_FOLDER), folder.join(Report::FILE_NAME));
    let wrote =
        format!("Wrote the image {}\nDetails are in {}\n", image.display(), details.display());
    summary::print(report, &(summary::of_report(report) + &wrote), json)?;
    match report.verification.verdict {
        Verdict::Differs => Err(Failure::check_failed(
            "the hardened image does not behave like the original; do not use it",
        )),
        Verdict::Protected | Verdict::Leaks | Verdict::NoSecret | Verdict::Unobserved => Ok(()),
    }
}
