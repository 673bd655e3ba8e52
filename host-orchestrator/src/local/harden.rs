//! `cfxctl harden --out DIR -- PROGRAM [ARG]...`

use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use cfx_formats::manifest::Manifest;
use cfx_formats::profile::sha256_hex;
use cfx_formats::report::{Report, Verdict};
use cfx_formats::settings::Masking;
use cfx_formats::tolerance::Tolerance;

use super::trial::Trial;
use super::{build, command, secrets};
use crate::cli::Harden;
use crate::pipeline::build::Build;
use crate::pipeline::drift::Events;
use crate::pipeline::plan::named_modules;
use crate::pipeline::plan::refusals;
use crate::pipeline::profiles;
use crate::pipeline::rounds::Finished;
use crate::pipeline::verdict::findings;
use crate::report::{self, summary};
use crate::system::output_folder::OutputFolder;
use crate::terminal;
use crate::terminal::failure::Failure;
use crate::terminal::progress;

const INPUT_FILE: &str = "stdin";

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("give --out DIR, and the command to analyse after --")]
    Usage,
    #[error("cannot finish the output folder: {0}")]
    Output(io::Error),
}

pub fn harden(options: &Harden) -> Result<(), Failure> {
    let invocation = command::find(&options.command)?;
    let linker = command::linker(&invocation);
    let process = linker.preflight(&invocation.program)?;
    command::check_executable(linker.root(), &invocation.program)?;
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

    let mut trial = Trial::new(&invocation, exercising.as_ref(), &secrets, options.timeout)?;
    let build = Build {
        linker: &linker,
        masking,
        tolerance: &options.tolerance.over(Tolerance::default()),
        earlier,
        modules: &options.modules,
        drift: &drift,
        cache: cache.as_ref(),
        folder: &folder,
    };
    let Finished { profile, store, verification, leakage } =
        build::run(build, &process, &mut trial)?;

    let hash = |file: &PathBuf| Ok((file.clone(), sha256_hex(&fs::read(folder.join(file))?)));
    let manifest = Manifest {
        input: keep_input(&trial.public_input()?, &folder).map_err(Error::Output)?,
        created_files: trial.watch().created().iter().cloned().collect(),
        files: store.files().map(hash).collect::<io::Result<_>>().map_err(Error::Output)?,
        invocation: invocation.clone(),
        exercising: exercising.clone(),
        secrets: secrets.clone(),
        launcher: store.launchers[&process.program.path].clone(),
    };
    let subject = invocation.program.display().to_string();
    let mut report = findings::report(subject, masking, store, verification, leakage);
    let replaced =
        report::of_folder(output.destination()).filter(|it| it.subject == report.subject);
    report.changes = replaced.map(|replaced| report::changes(&replaced, &report));
    output.write_document(profiles::FILE_NAME, &profile)?;
    output.write_document(Manifest::FILE_NAME, &manifest)?;
    report::write(&output, &report)?;
    let destination = output.destination().to_owned();
    output.commit()?;
    conclude(&report, &manifest, &destination, options.json)
}

/// Saves the public standard input that the command read, for `verify` to replay.
fn keep_input(bytes: &[u8], folder: &Path) -> io::Result<Option<PathBuf>> {
    if bytes.is_empty() {
        return Ok(None);
    }
    let mut options = fs::File::options();
    options
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(folder.join(INPUT_FILE))?
        .write_all(bytes)?;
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
    let (launcher, details) = (folder.join(&manifest.launcher), folder.join(Report::PAGE_NAME));
    let wrote = format!("Wrote {}\nDetails are in {}\n", launcher.display(), details.display());
    terminal::print(report, &(summary::of_report(report) + &wrote), json)?;
    match report.verification.verdict {
        Verdict::Differs => Err(Failure::check_failed(format_args!(
            "{} does not behave like the original; do not use it",
            launcher.display()
        ))),
        _ => Ok(()),
    }
}
