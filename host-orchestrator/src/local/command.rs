//! Finds the program that a command line names.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, io};

use cfx_formats::manifest::{Argument, Invocation};

use crate::pipeline::plan::linking::Linker;
use crate::system::root::Root;

const DEFAULT_SEARCH_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("give the command to analyse after --")]
    Missing,
    #[error("cannot tell the current folder: {0}")]
    NoWorkingFolder(io::Error),
    #[error("{0} was not found in PATH; for a program in this folder, write ./{0}")]
    NotInPath(PathBuf),
    #[error("{0} is not executable")]
    NotExecutable(PathBuf),
}

pub fn find(command: &[OsString]) -> Result<Invocation, Error> {
    let (name, arguments) = command.split_first().ok_or(Error::Missing)?;
    let working_folder = env::current_dir().map_err(Error::NoWorkingFolder)?;
    let search_path = env::var_os("PATH").unwrap_or_else(|| DEFAULT_SEARCH_PATH.into());
    let program = Root::new(Path::new("/"), &working_folder)
        .find_program(name.as_ref(), &search_path)
        .ok_or_else(|| Error::NotInPath(name.into()))?;
    let library_path = env::var("LD_LIBRARY_PATH").ok();
    let (name, arguments) =
        (Argument(name.clone()), arguments.iter().cloned().map(Argument).collect());
    Ok(Invocation { program, name, arguments, working_folder, library_path })
}

pub fn linker(invocation: &Invocation) -> Linker {
    let root = Root::new(Path::new("/"), &invocation.working_folder);
    Linker::new(root, invocation.library_path.as_deref())
}

pub fn check_executable(root: &Root, program: &Path) -> Result<(), Error> {
    if root.is_executable(program) { Ok(()) } else { Err(Error::NotExecutable(program.into())) }
}
