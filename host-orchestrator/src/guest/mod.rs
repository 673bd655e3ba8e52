//! What guests boot, and the talk with their agent.

mod agent;
mod boot_files;
mod greeting;

use std::io;

use cfx_formats::frames::FrameError;
use cfx_formats::kernel::RegisterProtection;

pub use self::agent::{Agent, persist};
pub use self::boot_files::{BootFiles, Flavour, Product, cached_kernel, check_packages};
pub use self::greeting::{explain, greet};
use crate::interrupt::Interrupted;
use crate::{hosts, tool};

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
    #[error(
        "the guest's kernel reports {}, so it gets no production secret; remove guest.kernel from \
         the workload, or name a kernel from `cfxctl kernel build`",
        .0.describe()
    )]
    Unprotected(RegisterProtection),
    #[error("the guest's agent gave an answer that does not fit the request")]
    Unexpected,
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}
