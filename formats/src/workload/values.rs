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

/// Where the value of a file comes from.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "expected the path of a file, or { command = COMMAND }")]
pub enum Source {
    File(PathBuf),
    /// What it prints.
    Command {
        command: CommandLine,
    },
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(formatter),
            Self::Command { command } => write!(formatter, "the output of `{command}`"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Staging,
    Production,
}

impl fmt::Display for Stage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Staging { "staging" } else { "production" })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "u32")]
pub struct VolumeSize(pub u32);

impl Default for VolumeSize {
    fn default() -> Self {
        Self(1024)
    }
}

impl TryFrom<u32> for VolumeSize {
    type Error = &'static str;

    fn try_from(mib: u32) -> Result<Self, Self::Error> {
        (16..=8 << 20).contains(&mib).then_some(Self(mib)).ok_or("a volume has 16 to 8388608 MiB")
    }
}
