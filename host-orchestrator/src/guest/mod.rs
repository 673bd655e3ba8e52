//! QEMU guests, and the talk with their agent.

mod agent;
mod boot_files;
mod qemu;

use std::io;
use std::process::ExitStatus;

use cfx_formats::frames::FrameError;
use cfx_formats::kernel::RegisterProtection;

pub use self::agent::{Agent, persist};
pub use self::boot_files::{BootFiles, Flavour, cached_kernel};
pub use self::qemu::{Guest, Machine, publish};
use crate::interrupt::Interrupted;
use crate::tool;

/// Every guest runs under QEMU's emulator, without SEV-SNP.
pub const SIMULATED: bool = true;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Tool(#[from] tool::Error),
    #[error("cannot prepare the guest: {0}")]
    Prepare(#[from] io::Error),
    #[error("cannot publish port {port} on 127.0.0.1: {cause}")]
    Port { port: u16, cause: io::Error },
    #[error("the guest did not boot within {seconds} s (timeouts.boot); {console}")]
    BootTimeout { seconds: u64, console: String },
    #[error("QEMU ended ({status}); {console}")]
    Ended { status: ExitStatus, console: String },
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
