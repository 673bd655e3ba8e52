//! A folder that `harden` wrote, and the command to run from it again.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use cfx_formats::document::{Document, DocumentError};
use cfx_formats::manifest::{Argument, Exercising, Invocation, Manifest};
use cfx_formats::report::Report;
use cfx_formats::settings::Secrets;

use super::exercising::ExerciseOptions;
use super::files::set_aside::SetAside;
use super::running::input::Input;
use super::trial::Trial;
use crate::pipeline::profiles::has_hash;
use crate::terminal::failure::Failure;
use crate::terminal::progress;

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
    #[error("cannot prepare the runs: {0}")]
    Prepare(#[from] io::Error),
}

pub struct Recorded {
    /// Absolute, and free of symbolic links.
    pub folder: PathBuf,
    pub manifest: Manifest,
    pub report: Report,
    /// The manifest's, with any new arguments.
    pub invocation: Invocation,
    exercising: Option<Exercising>,
    earlier_results: SetAside,
}

impl Recorded {
    pub fn open(
        folder: &Path,
        arguments: &[OsString],
        exercising: &ExerciseOptions,
    ) -> Result<Self, Failure> {
        let (manifest, report) = documents(folder)?;
        let folder = folder.canonicalize().map_err(Error::Prepare)?;
        let invocation = invocation(&manifest.invocation, arguments)?;
        let exercising = exercising.over(manifest.exercising.as_ref())?;
        let earlier_results = SetAside::default();
        Ok(Self { folder, manifest, report, invocation, exercising, earlier_results })
    }

    /// If the command is the recorded one, moves aside the files that it created, until this is dropped.
    pub fn make_room(&mut self) -> Result<(), Failure> {
        let Manifest { invocation, secrets, created_files, .. } = &self.manifest;
        if self.invocation.arguments != invocation.arguments
            || self.invocation.working_folder != invocation.working_folder
        {
            return Ok(());
        }
        let is_gone = |file: &&PathBuf| !file.exists() && !created_files.contains(file);
        if let Some(gone) = secrets.files.iter().find(is_gone) {
            return Err(Error::SecretGone(gone.clone()).into());
        }
        for path in created_files {
            self.earlier_results.clear(path).map_err(Error::Prepare)?;
        }
        Ok(())
    }

    pub fn trial<'a>(
        &'a self,
        secrets: &'a Secrets,
        timeout_seconds: Option<u64>,
    ) -> Result<Trial<'a>, Failure> {
        let exercising = self.exercising.as_ref();
        let mut trial = Trial::new(&self.invocation, exercising, secrets, timeout_seconds)?;
        if let (Some(recorded), Some(input)) = (&self.manifest.input, trial.standard_input()) {
            let path = self.folder.join(recorded);
            replay_unless_given(input, &path).map_err(|cause| Error::Replay { path, cause })?;
        }
        Ok(trial)
    }
}

/// Refuses a folder whose files, or their originals, have changed.
pub fn documents(folder: &Path) -> Result<(Manifest, Report), Failure> {
    let manifest = read(folder, Manifest::FILE_NAME)?;
    let report = read(folder, Report::FILE_NAME)?;
    check_hashes(&folder.canonicalize().map_err(Error::Prepare)?, &manifest, &report)?;
    Ok((manifest, report))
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
fn invocation(recorded: &Invocation, arguments: &[OsString]) -> Result<Invocation, Error> {
    let mut invocation = recorded.clone();
    if !arguments.is_empty() {
        invocation.arguments = arguments.iter().cloned().map(Argument).collect();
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

fn replay_unless_given(input: &mut Input, recorded: &Path) -> io::Result<()> {
    if !input.offers_data(INPUT_PATIENCE)? {
        progress::line(format_args!("Replaying standard input from {}", recorded.display()));
        *input = Input::new(0, fs::File::open(recorded)?)?;
    }
    Ok(())
}
