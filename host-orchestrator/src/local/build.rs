//! Hardens a command on this machine into a folder.

use std::{env, slice};

use cfx_formats::manifest::Invocation;
use cfx_rewriter::PublicInput;

use super::secrets;
use super::trial::{Shipped, Trial};
use crate::pipeline::build::{Build, Subject};
use crate::pipeline::plan::linking::Process;
use crate::pipeline::rounds::Finished;
use crate::pipeline::stage::Baseline;
use crate::terminal::failure::Failure;

pub fn run(build: Build, process: &Process, trial: &mut Trial) -> Result<Finished, Failure> {
    let baseline = trial.baseline(build.linker.root(), build.masking)?;
    let unread = &baseline.observation.unread_secrets;
    if !unread.is_empty() {
        return Err(secrets::Error::NeverRead(unread.join(", ")).into());
    }
    let has_public_input = !trial.public_input()?.is_empty();
    let subject = Subject {
        programs: slice::from_ref(process),
        secrets: trial.secrets,
        only_public: Some(public_input(trial.invocation, &baseline, has_public_input)),
        seen_as: None,
        environment: &|name| env::var(name).ok(),
    };
    let folder = build.folder;
    build.run(subject, &baseline, |store| {
        let launcher = &store.launchers[&process.program.path];
        baseline.check(trial, &Shipped { folder, launcher, modules: &store.modules })
    })
}

/// The real key has another name than the analysed one, so only what is known to be public goes unmasked.
fn public_input(invocation: &Invocation, baseline: &Baseline, has_input: bool) -> PublicInput {
    let files = baseline.observation.public_files.iter();
    let files = Vec::from_iter(files.filter(|it| !baseline.suspect_files.contains(it)).cloned());
    let words = [&invocation.name].into_iter().chain(&invocation.arguments);
    let command = Vec::from_iter(words.map(|word| word.0.to_string_lossy().into_owned()));
    let names_public_file = |position: &usize| {
        let word = &command[*position];
        let path = word.split_once('=').map_or(&**word, |(_, path)| path);
        invocation.working_folder.join(path).canonicalize().is_ok_and(|it| files.contains(&it))
    };
    let arguments = (1..command.len()).filter(names_public_file).collect();
    PublicInput { descriptors: Vec::from_iter(has_input.then_some(0)), files, command, arguments }
}
