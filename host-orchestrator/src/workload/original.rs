//! Opens the image that a workload names, and checks that its commands make sense there.

use std::path::Path;

use cfx_formats::workload::Action;

use super::container::{Container, overridden};
use super::file::WorkloadFile;
use super::release::STORE;
use super::{Error, readiness};
use crate::pipeline::plan::linking::Linker;
use crate::pipeline::plan::refusals;
use crate::terminal::failure::Failure;
use crate::terminal::progress::Step;

/// `scratch` need not exist yet.
pub fn open(workload: &WorkloadFile, scratch: &Path) -> Result<(Container, Linker), Failure> {
    let container = unpack(workload, scratch)?;
    let library_path = container.environment.get("LD_LIBRARY_PATH");
    let linker = Linker::new(container.root.clone(), library_path.map(String::as_str));
    preflight(workload, &container, &linker)?;
    Ok((container, linker))
}

pub fn unpack(workload: &WorkloadFile, scratch: &Path) -> Result<Container, Error> {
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
        let started = container.process(command)?;
        let process = linker.preflight(&started.executable)?;
        let environment = |name: &str| started.environment.get(name).cloned();
        refusals::before_running(&container.root, &process, &started.arguments, &environment)?;
    }
    Ok(())
}
