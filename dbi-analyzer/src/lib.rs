//! Runs a program under the DynamoRIO taint client: program in, profile and repeats out.

mod exposures;
mod journal_file;
mod modules;
mod observation;
mod session;
mod timeline;

use std::io;
use std::path::{Path, PathBuf};

pub use observation::Observation;
pub use session::{Launch, Session, Subject};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error(
        "DynamoRIO cannot run from {}: the path must be absolute, shorter than {} bytes, \
         free of semicolons, and lack one of the three quote characters",
        .0.display(),
        session::LONGEST_FOLDER
    )]
    UnusableFolder(PathBuf),
    #[error("the secret socket `{0}` is neither a Unix socket's path nor tcp:PORT")]
    BadSocket(String),
    #[error("the program never started under the analyzer")]
    NeverStarted,
    #[error("the analysis is incomplete: {0}")]
    Incomplete(String),
}

impl Error {
    fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}
