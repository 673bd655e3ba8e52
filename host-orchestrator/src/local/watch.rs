//! One run of a command under the analyzer, be its program an original or a launcher.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use cfx_analyzer::Observation;
use cfx_formats::report::Report;
use cfx_rewriter::Error::{AlreadyHardened, Script};

use super::exercising::ExerciseOptions;
use super::trial::{Shipped, Trial};
use super::{command, recorded, secrets};
use crate::cli::SecretSources;
use crate::pipeline::plan::linking::{self, Linker};
use crate::pipeline::rewrite::store::LAUNCHERS;
use crate::system::root::Root;
use crate::terminal::failure::Failure;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{0} is a script; put its interpreter before it, as in: sh {0}")]
    Script(PathBuf),
    #[error("{0} is hardened; run it as DIR/bin/NAME, in the folder that `cfxctl harden` wrote")]
    Stray(PathBuf),
    #[error(
        "the command never read the secret {0}, so the run shows nothing of it; check its arguments"
    )]
    NeverRead(String),
}

pub struct Watched {
    pub subject: String,
    pub is_hardened: bool,
    pub root: Root,
    /// In the terms of the original files.
    pub observation: Observation,
}

pub fn watch(
    line: &[OsString],
    sources: &SecretSources,
    exercising: &ExerciseOptions,
    timeout: Option<u64>,
) -> Result<Watched, Failure> {
    let invocation = command::find(line)?;
    let linker = command::linker(&invocation);
    let hardened = launcher_in_folder(&linker, &invocation.program)?;
    command::check_executable(linker.root(), &invocation.program)?;
    let (secrets, exercising) = (secrets::resolve(sources)?, exercising.over(None)?);
    let mut trial = Trial::new(&invocation, exercising.as_ref(), &secrets, timeout)?;
    let shipped = hardened.as_ref().map(|(folder, launcher, report)| Shipped {
        folder,
        launcher,
        modules: &report.modules,
    });
    let observation = trial.observe_once(shipped.as_ref())?;
    if !observation.unread_secrets.is_empty() {
        return Err(Error::NeverRead(observation.unread_secrets.join(", ")).into());
    }
    let (subject, root) = (invocation.program.display().to_string(), linker.root().clone());
    Ok(Watched { subject, is_hardened: hardened.is_some(), root, observation })
}

/// For a hardened program: its folder, its path in there, and the folder's report.
fn launcher_in_folder(
    linker: &Linker,
    program: &Path,
) -> Result<Option<(PathBuf, PathBuf, Report)>, Failure> {
    use cfx_rewriter::Error::{FipsModule, NeedsJit, TextRelocations, TooLarge};
    use linking::Error::Unsupported;
    match linker.preflight(program) {
        // What only the rewriter cannot take can still be watched.
        Ok(_)
        | Err(Unsupported {
            cause: NeedsJit(_) | FipsModule(_) | TextRelocations | TooLarge(_),
            ..
        }) => Ok(None),
        Err(Unsupported { cause: Script, .. }) => Err(Error::Script(program.into()).into()),
        Err(Unsupported { cause: AlreadyHardened, .. }) => {
            let file = linker.root().canonical(program)?;
            let folder = file.parent().filter(|it| it.ends_with(LAUNCHERS)).and_then(Path::parent);
            let folder = folder.filter(|folder| folder.join(Report::FILE_NAME).exists());
            let folder = folder.ok_or_else(|| Error::Stray(program.into()))?;
            let (_, report) = recorded::documents(folder)?;
            Ok(Some((folder.into(), file.strip_prefix(folder)?.into(), report)))
        }
        Err(error) => Err(error.into()),
    }
}
