//! Production guests: `cfxctl enroll vm`, `status`, `logs` and `stop`.

pub mod arguments;
mod logs;
mod start;
mod state;
mod status;
mod stop;

use std::io;
use std::path::PathBuf;

use cfx_formats::document::DocumentError;

pub use self::logs::logs;
pub use self::start::enroll;
pub use self::status::status;
pub use self::stop::stop;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0:?} cannot be a guest's name; use up to 63 letters, digits, dots, dashes and underscores, \
         starting with a letter or a digit"
    )]
    BadName(String),
    #[error("there is no home folder to keep guests in; set CFX_STATE_DIR")]
    NoStateFolder,
    #[error("cannot use {path}: {cause}")]
    State { path: PathBuf, cause: io::Error },
    #[error("{path}: {cause}")]
    Malformed { path: PathBuf, cause: DocumentError },
    #[error("the guest {0} is running already; stop it with: cfxctl stop {0}")]
    Running(String),
    #[error("there is no guest named {0}; `cfxctl status` lists them")]
    Unknown(String),
    #[error("the guest {0} is still starting")]
    Starting(String),
    #[error("the guest {0} is down; its console is in: cfxctl logs --console {0}")]
    Down(String),
    #[error(transparent)]
    Host(#[from] crate::hosts::Error),
}
