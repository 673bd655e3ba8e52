//! What guests boot, and the talk with their agent.

mod agent;
mod boot_files;
mod greeting;
mod link;

use std::io;

use cfx_formats::frames::FrameError;

pub use self::agent::Agent;
pub use self::boot_files::{BootFiles, Flavour, Product, cached_kernel, check_packages};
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
