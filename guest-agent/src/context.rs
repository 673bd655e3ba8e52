//! The agent's errors all end as text for the host, so they are I/O errors that say what was tried.

use std::fmt::Display;
use std::io;

pub trait Context<T> {
    fn cannot(self, action: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let mut text = format!("cannot {action}: {error}");
            let mut source = std::error::Error::source(&error);
            while let Some(cause) = source {
                text += &format!(": {cause}");
                source = cause.source();
            }
            io::Error::new(error.kind(), text)
        })
    }
}

/// The outcome of a C function that returns 0 or sets `errno`.
pub fn checked(returned: libc::c_int) -> io::Result<()> {
    if returned == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
