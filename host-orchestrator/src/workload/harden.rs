//! `cfxctl harden --workload FILE`

use std::path::{Path, PathBuf};

use cfx_formats::release::Release;
use cfx_formats::report::{Images, OpenItem, OpenKind, Report, Verdict};
use cfx_formats::settings::Masking;
use cfx_formats::tolerance::Tolerance;

use super::container::Container;
use super::file::WorkloadFile;
use super::original;
use super::release::{self, STORE};
use super::staging::Staging;
use super::trial::{Shipped, Trial};
use crate::cli::Harden;
use crate::hosts::HostOptions;
use crate::pipeline::build::{Build, Subject};
use crate::pipeline::drift::Events;
use crate::pipeline::profiles::load_for_image;
use crate::pipeline::rewrite::cache::Cache;
use crate::pipeline::rounds::Finished;
use crate::pipeline::stage::Baseline;
use crate::pipeline::verdict::findings;
use crate::report::{self, summary};
use crate::system::janitor::{Janitor, Scratch};
use crate::system::output_folder::OutputFolder;
use crate::terminal;
use crate::terminal::failure::Failure;
use crate::terminal::progress::Step;

pub const PROFILE: &str = "profile.json";

pub struct Hardening<'a> {
    pub workload: &'a WorkloadFile,
    pub masking: Masking,
    pub tolerance: Tolerance,
    pub host: &'a HostOptions,
    /// Besides the workload's own.
    pub modules: &'a [PathBuf],
    /// Of earlier analyses of the same files.
    pub profiles: &'a [PathBuf],
    pub drift: &'a [Events],
    pub cache: Option<Cache>,
    /// The report of the workload's last release.
    pub last: Option<&'a Report>,
}

pub fn harden(path: &Path, options: &Harden) -> Result<(), Failure> {
    let workload = WorkloadFile::load(path)?.with_timeout(options.timeout);
    let out = options.out.clone().unwrap_or_else(|| workload.default_release());
    let last = report::of_folder(&out).or_else(|| report::of_folder(&workload.default_release()));
    let hardening = Hardening {
        workload: &workload,
        masking: options.masking.over(workload.settings.masking()),
        tolerance: options.tolerance.over(workload.settings.tolerance()),
        host: &options.host,
        modules: &options.modules,
        profiles: &options.profiles,
        drift: &Events::load_all(&options.drift)?,
        cache: options.cache()?,
        last: last.as_ref(),
    };
    let (report, destination) = harden_into(&hardening, &out)?;
    conclude(&report, &destination, options.json)
}

/// Returns the report, and the absolute path of the release's folder.
pub fn harden_into(hardening: &Hardening, out: &Path) -> Result<(Report, PathBuf), Failure> {
    let &Hardening {
        workload,
        masking,
        ref tolerance,
        host,
        modules,
        profiles,
        drift,
        ref cache,
        ..
    } = hardening;
    let output = OutputFolder::begin(out)?;
    let _janitor = Janitor::for_folder(output.path())?;
    let scratch = Scratch::temporary()?;
    let within = |name| scratch.path().join(name);

    let (original, linker) = original::open(workload, &within("original"))?;
    let earlier = profiles.iter().map(|path| load_for_image(path, &original.root));
    let earlier = earlier.collect::<Result<_, _>>()?;
    let staging = Staging::new(workload, host, &within("boot"))?;
    let exercises_sha256 = workload.exercises_sha256()?;
    let simulated = staging.is_simulated();
    let (mut trial, baseline) = Trial::begin(&staging, &original, masking)?;

    let keepers = baseline.observation.profile.modules.iter().filter(|it| it.program_held_secrets);
    let subject = Subject {
        programs: &keepers.map(|it| linker.preflight(&it.path)).collect::<Result<Vec<_>, _>>()?,
        secrets: &workload.settings.secret_sources(),
        only_public: None,
        seen_as: Some(Path::new(STORE)),
        environment: &|name| original.environment.get(name).cloned(),
    };
    let named = workload.settings.modules.iter().map(|path| &path.0).chain(modules);
    let (modules, folder) = (&Vec::from_iter(named.cloned()), &within("store"));
    let (linker, cache) = (&linker, cache.as_ref());
    let build = Build { linker, masking, tolerance, earlier, modules, drift, cache, folder };
    let mut image_id = String::new();
    let finished = build.run(subject, &baseline, |store| {
        let step = Step::start("Writing the hardened image");
        release::write_image(&original, store, folder, output.path())?;
        let unpacked = Scratch::temporary()?;
        let hardened = release::open_image(output.path(), &unpacked.path().join("hardened"))?;
        step.finish();
        image_id = hardened.image.id.clone();
        baseline.check(&mut trial, &Shipped { image: &hardened, modules: &store.modules })
    });
    let Finished { profile, mut store, verification, leakage } = finished?;
    store.open.extend(secrets_in_image(workload, &original, &baseline));
    store.open.push(OpenKind::Boundary.item(
        "the guest's agent is not hardened: a host that watches its ciphertext may recover the key of \
         the session that delivers the secrets",
    ));
    let release = Release {
        workload: workload.path.clone(),
        image_id,
        original_image_id: original.image.id,
        settings_sha256: workload.settings_sha256(),
        exercises_sha256,
        cfx_sha256: release::cfx_sha256()?,
        verdict: verification.verdict,
        simulated,
    };
    let images = Some(Images {
        name: workload.settings.image.clone(),
        original_id: release.original_image_id.clone(),
        hardened_id: release.image_id.clone(),
    });
    let subject = workload.path.display().to_string();
    let report = findings::report(subject, masking, store, verification, leakage);
    let mut report = Report { simulated, images, ..report };
    report.changes = hardening.last.map(|last| report::changes(last, &report));
    output.write_document(PROFILE, &profile)?;
    output.write_document(Release::FILE_NAME, &release)?;
    report::write(&output, &report)?;
    let destination = output.destination().to_owned();
    output.commit()?;
    Ok((report, destination))
}

fn secrets_in_image(
    workload: &WorkloadFile,
    container: &Container,
    baseline: &Baseline,
) -> Vec<OpenItem> {
    let unmounted = workload.settings.secrets.files.iter().filter(|file| file.staging.is_none());
    let baked = unmounted.map(|file| &file.path.0).filter(|it| container.root.open(it).is_ok());
    let item = |path: &Path| {
        let detail = format!("the secret {} is in the image, which the host reads", path.display());
        OpenKind::ExposedSecret.item(detail)
    };
    let variables = baseline.observation.read_suspects.iter().map(|name| {
        OpenKind::ExposedSecret.item(format!(
            "the variable {name} is in the image, which the host reads; if it is secret, move it to [[secrets.env]]"
        ))
    });
    baked.map(|path| item(path)).chain(variables).collect()
}

fn conclude(report: &Report, folder: &Path, json: bool) -> Result<(), Failure> {
    let (image, details) = (folder.join(Release::IMAGE_FOLDER), folder.join(Report::PAGE_NAME));
    let mut wrote =
        format!("Wrote the image {}\nDetails are in {}\n", image.display(), details.display());
    if report.verification.verdict == Verdict::Protected {
        wrote += "Next: `cfxctl enroll vm` starts a guest with it, and `cfxctl rollout` updates those that run\n";
    }
    terminal::print(report, &(summary::of_report(report) + &wrote), json)?;
    match report.verification.verdict {
        Verdict::Differs => Err(Failure::check_failed(
            "the hardened image does not behave like the original; do not use it",
        )),
        _ => Ok(()),
    }
}
