//! `cfxctl harden --out DIR -- PROGRAM [ARG]...`

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use cfx_formats::manifest::{Argument, Invocation, Manifest};
use cfx_formats::profile::sha256_hex;
use cfx_formats::report::{Report, Verdict};
use cfx_formats::settings::{Masking, Secrets};

use super::trial::{Shipped, Trial};
use super::{profiles, secrets};
use crate::cli::Harden;
use crate::drift::Events;
use crate::failure::Failure;
use crate::output_folder::OutputFolder;
use crate::pipeline::linking::{Linker, Process};
use crate::pipeline::plan::{Plan, named_modules};
use crate::pipeline::root::Root;
use crate::pipeline::store::{Job, Store};
use crate::pipeline::{findings, refusals, summary};
use crate::progress;

const INPUT_FILE: &str = "stdin";
const DEFAULT_SEARCH_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("give --out DIR, and the command to analyse after --")]
    Usage,
    #[error("cannot tell the current folder: {0}")]
    NoWorkingFolder(io::Error),
    #[error("{0} was not found in PATH; for a program in this folder, write ./{0}")]
    NotInPath(PathBuf),
    #[error("{0} is not executable")]
    NotExecutable(PathBuf),
    #[error("cannot finish the output folder: {0}")]
    Output(io::Error),
}

pub fn harden(options: &Harden) -> Result<(), Failure> {
    let (invocation, linker, process) = preflight(&options.command)?;
    named_modules(&linker, &process, &options.modules)?;
    let environment = |name: &str| env::var(name).ok();
    refusals::before_running(linker.root(), &process, &options.command, &environment)?;
    let masking = options.masking.over(Masking::default());
    let secrets = secrets::resolve(&options.secrets)?;
    let exercising = options.exercising.over(None)?;
    let earlier = options.profiles.iter().map(|path| profiles::load(path, &process.program.path));
    let earlier = earlier.collect::<Result<Vec<_>, _>>()?;
    let drift = Events::load_all(&options.drift)?;
    let cache = options.cache()?;
    let output = OutputFolder::begin(options.out.as_deref().ok_or(Error::Usage)?)?;
    let folder = output.path().canonicalize().map_err(Error::Output)?;

    let mut trial =
        Trial::new(&invocation, exercising.as_ref(), &secrets, masking.level, options.timeout)?;
    let before = trial.observe_original()?;
    if !before.unread_secrets.is_empty() {
        return Err(secrets::Error::NeverRead(before.unread_secrets.join(", ")).into());
    }
    refusals::after_analysis(linker.root(), &before, &environment)?;
    let mut profile = before.profile.clone();
    earlier.iter().try_for_each(|other| profile.merge(other))?;

    let plan = Plan::new(&linker, std::slice::from_ref(&process), &profile, &options.modules)?;
    drift.iter().try_for_each(|events| events.add_to(&mut profile, &plan))?;
    let job = Job {
        plan: &plan,
        profile: &profile,
        masking: &masking,
        folder: &folder,
        seen_as: None,
        cache: cache.as_ref(),
    };
    let store = Store::write(&job)?;
    let launcher = store.launchers[&process.program.path].clone();
    let shipped = Shipped { folder: &folder, launcher: &launcher, modules: &store.modules };
    let verification = trial.verify(&before, &shipped)?;
    refusals::after_trial(&before, &store.modules, &verification)?;

    let hash = |file: &PathBuf| Ok((file.clone(), sha256_hex(&fs::read(folder.join(file))?)));
    let manifest = Manifest {
        input: keep_input(&mut trial, &secrets, &folder).map_err(Error::Output)?,
        created_files: trial.watch().created().iter().cloned().collect(),
        files: store.files().map(hash).collect::<io::Result<_>>().map_err(Error::Output)?,
        invocation: invocation.clone(),
        exercising: exercising.clone(),
        secrets: secrets.clone(),
        launcher,
    };
    let subject = invocation.program.display().to_string();
    let report = findings::report(subject, false, masking, store, verification);
    output.write_document(profiles::FILE_NAME, &profile)?;
    output.write_document(Manifest::FILE_NAME, &manifest)?;
    output.write_document(Report::FILE_NAME, &report)?;
    let destination = output.destination().to_owned();
    output.commit()?;
    conclude(&report, &manifest, &destination, options.json)
}

fn preflight(command: &[OsString]) -> Result<(Invocation, Linker, Process), Failure> {
    let (name, arguments) = command.split_first().ok_or(Error::Usage)?;
    let working_folder = env::current_dir().map_err(Error::NoWorkingFolder)?;
    let root = Root::new(Path::new("/"), &working_folder);
    let search_path = env::var_os("PATH").unwrap_or_else(|| DEFAULT_SEARCH_PATH.into());
    let program = root
        .find_program(name.as_ref(), &search_path)
        .ok_or_else(|| Error::NotInPath(name.into()))?;
    let library_path = env::var("LD_LIBRARY_PATH").ok();
    let linker = Linker::new(root, library_path.as_deref());
    let process = linker.preflight(&program)?;
    if !linker.root().is_executable(&program) {
        return Err(Error::NotExecutable(program).into());
    }
    let (name, arguments) =
        (Argument(name.clone()), arguments.iter().cloned().map(Argument).collect());
    Ok((Invocation { program, name, arguments, working_folder, library_path }, linker, process))
}

/// Saves the public standard input that the command read, for `verify` to replay.
fn keep_input(trial: &mut Trial, secrets: &Secrets, folder: &Path) -> io::Result<Option<PathBuf>> {
    let bytes = trial.standard_input().map_or(Ok(Vec::new()), |input| input.consumed())?;
    if bytes.is_empty() || secrets::is_secret_input(secrets, &bytes) {
        return Ok(None);
    }
    let mut options = fs::File::options();
    options
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(folder.join(INPUT_FILE))?
        .write_all(&bytes)?;
    Ok(Some(INPUT_FILE.into()))
}

fn conclude(
    report: &Report,
    manifest: &Manifest,
    folder: &Path,
    json: bool,
) -> Result<(), Failure> {
    if let Some(input) = &manifest.input {
        let input = folder.join(input);
        progress::line(format_args!(
            "Standard input is kept in {} for verify; if it is secret, harden with --secret-fd 0",
            input.display()
        ));
    }
    let (launcher, details) = (folder.join(&manifest.launcher), folder.join(Report::FILE_NAME));
    let wrote = format!("Wrote {}\nDetails are in {}\n", launcher.display(), details.display());
    summary::print(report, &(summary::of_report(report) + &wrote), json)?;
    match report.verification.verdict {
        Verdict::Differs => Err(Failure::check_failed(format_args!(
            "{} does not behave like the original; do not use it",
            launcher.display()
        ))),
        Verdict::Protected | Verdict::Leaks | Verdict::NoSecret | Verdict::Unobserved => Ok(()),
    }
}
