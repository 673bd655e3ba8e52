//! `cfxctl verify DIR [-- ARG...]`

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use cfx_analyzer::Observation;
use cfx_formats::document::{Document, DocumentError};
use cfx_formats::manifest::{Argument, Invocation, Manifest};
use cfx_formats::report::{Report, Verdict};
use cfx_formats::settings::Secrets;

use super::input::Input;
use super::profiles::has_hash;
use super::set_aside::SetAside;
use super::trial::{Shipped, Trial};
use super::{arguments, secrets};
use crate::cli::Verify;
use crate::failure::Failure;
use crate::pipeline::summary;
use crate::progress;

/// How long a silent pipe may take to show that it carries this run's input.
const INPUT_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot read {path}: {cause}; give a folder that `cfxctl harden --out` wrote")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{path}: {cause}")]
    Malformed { path: PathBuf, cause: DocumentError },
    #[error("{0} has changed or gone since it was hardened; harden again")]
    OriginalChanged(PathBuf),
    #[error("the command was analysed in {0}, which is gone; give its arguments after --")]
    WorkingFolderGone(PathBuf),
    #[error("the secret file {0} is gone; give arguments with another key after --")]
    SecretGone(PathBuf),
    #[error("cannot replay {path}: {cause}; give the command's input on standard input")]
    Replay { path: PathBuf, cause: io::Error },
    #[error("the run read no secret, so it proves nothing; see --secret-file and --secret-fd")]
    NoSecret,
    #[error("cannot prepare the runs: {0}")]
    Prepare(#[from] io::Error),
}

pub fn verify(options: &Verify) -> Result<(), Failure> {
    let manifest: Manifest = read(&options.folder, Manifest::FILE_NAME)?;
    let report: Report = read(&options.folder, Report::FILE_NAME)?;
    let folder = options.folder.canonicalize().map_err(Error::Prepare)?;
    check_hashes(&folder, &manifest, &report)?;

    let invocation = invocation(&manifest.invocation, options)?;
    let exercising = options.exercising.over(manifest.exercising.as_ref())?;
    let named = secrets::resolve(&options.secrets)?;
    let secrets = all_secrets(&manifest, &invocation, &named);
    let is_recorded = invocation.arguments == manifest.invocation.arguments
        && invocation.working_folder == manifest.invocation.working_folder;
    let mut recorded_files = manifest.secrets.files.iter().filter(|_| is_recorded);
    if let Some(gone) =
        recorded_files.find(|file| !file.exists() && !manifest.created_files.contains(file))
    {
        return Err(Error::SecretGone(gone.clone()).into());
    }
    let mut earlier_results = SetAside::default();
    for path in manifest.created_files.iter().filter(|_| is_recorded) {
        earlier_results.clear(path).map_err(Error::Prepare)?;
    }
    let mut trial = Trial::new(
        &invocation,
        exercising.as_ref(),
        &secrets,
        report.masking.level,
        options.timeout,
    )?;
    if let (Some(recorded), Some(input)) = (&manifest.input, trial.standard_input()) {
        let path = folder.join(recorded);
        replay_unless_given(input, &path).map_err(|cause| Error::Replay { path, cause })?;
    }

    let before = trial.observe_original()?;
    check_secrets_were_read(&before, &named, &secrets, &manifest.secrets)?;
    let shipped =
        Shipped { folder: &folder, launcher: &manifest.launcher, modules: &report.modules };
    let verification = trial.verify(&before, &shipped)?;
    let text = summary::of_verification(&report.subject, &verification);
    summary::print(&verification, &text, options.json)?;
    match verification.verdict {
        Verdict::Protected => Ok(()),
        Verdict::Unobserved => Err(Failure::refused(summary::verdict(&verification))),
        // With every store masked, protection does not depend on finding secrets.
        Verdict::NoSecret if report.masking.mask_everything && count(&secrets) == 0 => Ok(()),
        Verdict::NoSecret => Err(Error::NoSecret.into()),
        Verdict::Leaks | Verdict::Differs => {
            Err(Failure::check_failed(summary::verdict(&verification)))
        }
    }
}

fn read<D: Document>(folder: &Path, name: &str) -> Result<D, Error> {
    let path = folder.join(name);
    let json = fs::read(&path).map_err(|cause| Error::Unreadable { path: path.clone(), cause })?;
    D::from_json(&json).map_err(|cause| Error::Malformed { path, cause })
}

fn check_hashes(folder: &Path, manifest: &Manifest, report: &Report) -> Result<(), Failure> {
    for file in report.modules.iter().map(|module| &module.file).chain(manifest.files.keys()) {
        let path = folder.join(file);
        if !manifest.files.get(file).is_some_and(|sha256| has_hash(&path, sha256)) {
            let path = path.display();
            return Err(Failure::check_failed(format!("{path} is not the file that harden wrote")));
        }
    }
    let mut ran = report.modules.iter().filter(|module| module.profiled);
    match ran.find(|module| !has_hash(&module.path, &module.sha256)) {
        Some(module) => Err(Error::OriginalChanged(module.path.clone()).into()),
        None => Ok(()),
    }
}

/// Recorded arguments mean what they meant in the recorded folder, and new ones in the current.
fn invocation(recorded: &Invocation, options: &Verify) -> Result<Invocation, Error> {
    let mut invocation = recorded.clone();
    if !options.arguments.is_empty() {
        invocation.arguments = options.arguments.iter().cloned().map(Argument).collect();
        invocation.working_folder = env::current_dir()?;
        let from_recorded_folder = |list: &String| {
            let folders = list.split(':').map(|folder| match folder.starts_with(['/', '$']) {
                true => folder.to_owned(),
                false => recorded.working_folder.join(folder).display().to_string(),
            });
            folders.collect::<Vec<_>>().join(":")
        };
        invocation.library_path = recorded.library_path.as_ref().map(from_recorded_folder);
    } else if !recorded.working_folder.is_dir() {
        return Err(Error::WorkingFolderGone(recorded.working_folder.clone()));
    }
    Ok(invocation)
}

/// What the command line names, what was recorded, and, if it names nothing, the new arguments that
/// stand where a secret file stood.
fn all_secrets(manifest: &Manifest, invocation: &Invocation, named: &Secrets) -> Secrets {
    let recorded = &manifest.secrets;
    let mut all = named.clone();
    all.randomness &= recorded.randomness;
    all.files.extend(recorded.files.iter().filter(|file| file.is_file()).cloned());
    all.sockets.extend_from_slice(&recorded.sockets);
    if count(named) == 0 {
        all.descriptors.extend_from_slice(&recorded.descriptors);
        for file in arguments::successors(&manifest.invocation, &recorded.files, invocation) {
            if !all.files.contains(&file) {
                let shown = file.display();
                progress::line(format_args!(
                    "Taking {shown} as secret; if it is not the key, give --secret-file"
                ));
                all.files.push(file);
            }
        }
    }
    secrets::without_duplicates(all)
}

fn replay_unless_given(input: &mut Input, recorded: &Path) -> io::Result<()> {
    if !input.offers_data(INPUT_PATIENCE)? {
        progress::line(format_args!("Replaying standard input from {}", recorded.display()));
        *input = Input::new(0, fs::File::open(recorded)?)?;
    }
    Ok(())
}

/// Randomness alone does not vouch for a program whose key came from a file.
fn check_secrets_were_read(
    before: &Observation,
    named: &Secrets,
    all: &Secrets,
    recorded: &Secrets,
) -> Result<(), Failure> {
    let unread = &before.unread_secrets;
    if let Some(source) = names(named).find(|source| unread.contains(source)) {
        return Err(secrets::Error::NeverRead(source).into());
    }
    if count(recorded) > 0 && unread.len() >= count(all) {
        return Err(Error::NoSecret.into());
    }
    Ok(())
}

fn names(secrets: &Secrets) -> impl Iterator<Item = String> {
    let files = secrets.files.iter().map(|file| file.display().to_string());
    let descriptors = secrets.descriptors.iter().map(|number| format!("descriptor {number}"));
    files.chain(secrets.sockets.iter().cloned()).chain(descriptors)
}

fn count(secrets: &Secrets) -> usize {
    names(secrets).count()
}
