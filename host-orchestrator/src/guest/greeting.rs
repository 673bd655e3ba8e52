//! Waits for a new guest's agent, and says what became of a guest that fell silent.

use std::io;
use std::time::Duration;

use cfx_formats::frames::FrameError;

use super::{Agent, Error};
use crate::hosts::{self, Handle};

/// Returns once the agent answers.
pub fn greet(guest: &Handle, patience: Duration) -> Result<Agent, Error> {
    let agent = guest.connect().map_err(Error::Host).and_then(Agent::over);
    match agent.and_then(|mut agent| agent.hello(patience).map(|()| agent)) {
        Err(Error::Link(FrameError::Io(cause))) if cause.kind() == io::ErrorKind::TimedOut => {
            Err(Error::BootTimeout { seconds: patience.as_secs(), console: guest.console_ending() })
        }
        greeted => greeted.map_err(|error| with_console(guest, error)),
    }
}

/// Adds the end of the console to a failure of the link.
pub fn with_console(guest: &Handle, error: Error) -> Error {
    let is_of_link = matches!(
        error,
        Error::Link(_) | Error::Host(hosts::Error::Down | hosts::Error::Connect(_))
    );
    if !is_of_link {
        return error;
    }
    match (guest.has_ended(), guest.console_ending()) {
        (true, console) => hosts::Error::Ended { console }.into(),
        (false, console) => Error::Broken { cause: Box::new(error), console },
    }
}
