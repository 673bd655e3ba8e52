//! Values that are checked as they are read, so that an error points at its line.

use std::fmt;
use std::num::NonZeroU16;
use std::path::{Component, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A program and its arguments. As in a Dockerfile, a plain string is a script for `/bin/sh`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a list of words, or one string for /bin/sh")]
pub enum CommandLine {
    Words(Vec<String>),
    Script(String),
}

impl CommandLine {
    pub fn words(&self) -> Vec<String> {
        match self {
            Self::Words(words) => words.clone(),
            Self::Script(script) => vec!["/bin/sh".into(), "-c".into(), script.clone()],
        }
    }
}

impl fmt::Display for CommandLine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Words(words) => formatter.write_str(&words.join(" ")),
            Self::Script(script) => match script.trim().split_once('\n') {
                Some((first_line, _)) => write!(formatter, "{first_line} ..."),
                None => formatter.write_str(script.trim()),
            },
        }
    }
}

/// An absolute path in the container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct GuestPath(pub PathBuf);

impl TryFrom<PathBuf> for GuestPath {
    type Error = &'static str;

    fn try_from(path: PathBuf) -> Result<Self, Self::Error> {
        if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
            return Err("a path in the container must start with / and hold no `..`");
        }
        Ok(Self(path.components().collect()))
    }
}

/// The name of an environment variable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Variable(pub String);

impl TryFrom<String> for Variable {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err("not the name of an environment variable");
        }
        Ok(Self(name))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct SecretSocket(pub String);

impl TryFrom<String> for SecretSocket {
    type Error = &'static str;

    fn try_from(address: String) -> Result<Self, Self::Error> {
        let port = address.strip_prefix("tcp:").map(str::parse::<NonZeroU16>);
        if !address.starts_with('/') && !matches!(port, Some(Ok(_))) {
            return Err("expected the absolute path of a Unix socket, or \"tcp:PORT\"");
        }
        Ok(Self(address))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct FileMode(pub u32);

impl TryFrom<String> for FileMode {
    type Error = &'static str;

    fn try_from(octal: String) -> Result<Self, Self::Error> {
        let mode = u32::from_str_radix(&octal, 8).ok().filter(|mode| *mode <= 0o777);
        mode.map(Self).ok_or("expected octal permissions, such as \"0440\"")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32")]
pub struct Seconds(pub u32);

impl Seconds {
    pub fn duration(self) -> Duration {
        Duration::from_secs(self.0.into())
    }
}

impl TryFrom<u32> for Seconds {
    type Error = &'static str;

    fn try_from(seconds: u32) -> Result<Self, Self::Error> {
        if seconds == 0 { Err("a timeout is at least 1 second") } else { Ok(Self(seconds)) }
    }
}

/// A TCP port of the workload, and where production publishes it on 127.0.0.1.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Port {
    pub guest: NonZeroU16,
    /// Any free port if absent.
    pub host: Option<NonZeroU16>,
}

impl TryFrom<toml::Value> for Port {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        const EXPECTED: &str = "expected a TCP port from 1 to 65535, or \"HOST_PORT:GUEST_PORT\"";
        let text = match value {
            toml::Value::Integer(number) => number.to_string(),
            toml::Value::String(text) => text,
            _ => return Err(EXPECTED),
        };
        let number = |digits: &str| digits.parse().map_err(|_| EXPECTED);
        match text.split_once(':') {
            Some((host, guest)) => Ok(Self { guest: number(guest)?, host: Some(number(host)?) }),
            None => Ok(Self { guest: number(&text)?, host: None }),
        }
    }
}
