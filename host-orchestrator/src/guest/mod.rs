//! What guests boot, and the talk with their agent.

mod agent;
mod boot_files;
mod builds;
mod greeting;
mod link;

use std::io;
use std::path::PathBuf;

use cfx_formats::frames::FrameError;

pub use self::agent::Agent;
pub use self::boot_files::{BootFiles, check_initramfs_packages};
pub use self::builds::{Build, SUMS};
pub use self::greeting::{greet, with_console};
pub use self::link::{Link, PATIENCE, persist};
use crate::hosts;
use crate::system::interrupt::Interrupted;
use crate::system::tool;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Tool(#[from] tool::Error),
    #[error("cannot prepare the guest: {0}")]
    Prepare(#[from] io::Error),
    #[error("{path} does not have the hash that {SUMS} lists beside it; {remedy}")]
    Damaged { path: PathBuf, remedy: &'static str },
    #[error(transparent)]
    Host(#[from] hosts::Error),
    #[error("the guest did not boot within {seconds} s (timeouts.boot); {console}")]
    BootTimeout { seconds: u64, console: String },
    #[error("{cause}; {console}")]
    Broken { cause: Box<Error>, console: String },
    #[error("the guest's agent does not answer: {0}")]
    Link(#[from] FrameError),
    #[error("in the guest: {0}")]
    Refused(String),
    #[error("the guest's agent gave an answer that does not fit the request")]
    Unexpected,
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}
