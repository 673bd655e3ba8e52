//! How a command ends when it does not succeed.

use std::fmt::Display;
use std::process::ExitCode;

use super::progress;
use crate::system::interrupt;

/// One message and an exit status.
///
/// Every module's error converts to a refusal with `?`, so its text has to name its cause in full.
#[derive(Debug)]
pub enum Failure {
    /// Exit status 1: cfx did its work, and found a leak or a difference.
    CheckFailed(String),
    /// Exit status 2: cfx could not do its work.
    Refused(String),
}

impl Failure {
    pub fn check_failed(message: impl Display) -> Self {
        Self::CheckFailed(message.to_string())
    }

    pub fn refused(message: impl Display) -> Self {
        Self::Refused(message.to_string())
    }

    /// Prints the message and returns the exit status.
    pub fn report(self) -> ExitCode {
        let (message, status) = match (interrupt::check(), self) {
            // Whatever else went wrong during an interrupt is its consequence.
            (Err(interrupted), _) => (interrupted.to_string(), 2),
            (Ok(()), Self::CheckFailed(message)) => (message, 1),
            (Ok(()), Self::Refused(message)) => (message, 2),
        };
        progress::line(format_args!("cfxctl: {message}"));
        ExitCode::from(status)
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::refused(error)
    }
}
