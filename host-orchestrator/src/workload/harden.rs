//! `cfxctl harden --workload FILE`

use std::path::Path;

use cfx_formats::release::Release;
use cfx_formats::report::{OpenItem, OpenKind, Report, Verdict};

use super::baseline::Baseline;
use super::container::Container;
use super::file::WorkloadFile;
use super::release::{self, STORE};
use super::staging::Staging;
use super::{original, selection};
use crate::cli::Harden;
use crate::drift::Events;
use crate::failure::Failure;
use crate::janitor::{Janitor, Scratch};
use crate::output_folder::OutputFolder;
use crate::pipeline::store::{Job, Store};
use crate::pipeline::{findings, refusals, summary};
use crate::progress::Step;

const PROFILE: &str = "profile.json";

pub fn harden(path: &Path, options: &Harden) -> Result<(), Failure> {
    let workload = WorkloadFile::load(path)?.with_timeout(options.timeout);
    let masking = options.masking.over(workload.settings.masking());
    let drift = Events::load_all(&options.drift)?;
    let cache = options.cache()?;
    let output = OutputFolder::begin(options.out.as_ref().unwrap_or(&workload.default_release()))?;
    let _janitor = Janitor::for_folder(output.path())?;
    let scratch = Scratch::temporary()?;
    let within = |name| scratch.path().join(name);

    let (original, linker) = original::open(&workload, &within("original"))?;
    let staging = Staging::new(&workload, &options.host, masking.level, &within("boot"))?;
    let simulated = staging.is_simulated();
    let baseline = Baseline::take(&staging, &original)?;
    let environment = |name: &str| original.environment.get(name).cloned();
    refusals::after_analysis(&original.root, &baseline.observation, &environment)?;

    let (mut profile, folder) = (baseline.observation.profile.clone(), within("store"));
    let named = workload.settings.modules.iter().map(|path| &path.0).chain(&options.modules);
    let plan = selection::plan(&linker, &profile, &masking, &Vec::from_iter(named.cloned()))?;
    drift.iter().try_for_each(|events| events.add_to(&mut profile, &plan))?;
    let profile = &profile;
    let (seen_as, cache) = (Some(Path::new(STORE)), cache.as_ref());
    let job = Job { plan: &plan, profile, masking: &masking, folder: &folder, seen_as, cache };
    let mut store = Store::write(&job)?;
    store.open.extend(secrets_in_image(&workload, &original));
    let step = Step::start("Writing the hardened image");
    release::write_image(&original, &store, &folder, output.path())?;
    let hardened = release::open_image(output.path(), &within("hardened"))?;
    step.finish();

    let verification = baseline.verify(&staging, &hardened, &store.modules)?;
    refusals::after_trial(&baseline.observation, &store.modules, &verification)?;
    let release = Release {
        workload: workload.path.clone(),
        image_id: hardened.image.id,
        original_image_id: original.image.id,
        settings_sha256: workload.settings_sha256(),
        verdict: verification.verdict,
        simulated,
    };
    let report =
        findings::report(path.display().to_string(), simulated, masking, store, verification);
    output.write_document(PROFILE, profile)?;
    output.write_document(Release::FILE_NAME, &release)?;
    output.write_document(Report::FILE_NAME, &report)?;
    let destination = output.destination().to_owned();
    output.commit()?;
    conclude(&report, &destination, options.json)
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
