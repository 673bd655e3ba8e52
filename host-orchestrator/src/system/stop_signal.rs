//! The signal that asks a server to stop, as images and command lines name it.

use rustix::process::Signal;

/// `name` is a number, or a name with or without `SIG`. An empty one is SIGTERM.
pub fn number(name: &str) -> Option<i32> {
    let signal = match name.to_uppercase().trim_start_matches("SIG") {
        "" | "TERM" => Signal::TERM,
        "HUP" => Signal::HUP,
        "INT" => Signal::INT,
        "QUIT" => Signal::QUIT,
        "KILL" => Signal::KILL,
        "USR1" => Signal::USR1,
        "USR2" => Signal::USR2,
        "WINCH" => Signal::WINCH,
        "PWR" => Signal::POWER,
        number => Signal::from_named_raw(number.parse().ok()?)?,
    };
    Some(signal.as_raw())
}
