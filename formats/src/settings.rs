//! The operator's choices: what is secret, and how it is masked.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::de::value::{Error as NameError, StrDeserializer};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Masking {
    pub level: Level,
    pub masks: MaskGenerator,
    /// Treat every store as secret, whatever its tags say.
    pub mask_everything: bool,
    pub optimize: Optimize,
    pub channels: Channels,
}

/// What is closed besides the ciphertext channel, which always is. In files, a list of names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Channel>", into = "Vec<Channel>")]
pub struct Channels {
    /// Secret addresses.
    pub cache: bool,
    /// Secret branches, and divisions of secrets.
    pub timing: bool,
}

impl Channels {
    /// Neither a scan nor a linearized run stands in for its instructions.
    pub fn allow_avx512(self) -> bool {
        !self.cache && !self.timing
    }

    pub const CIPHERTEXT_ONLY: Self = Self { cache: false, timing: false };
    pub const ALL: Self = Self { cache: true, timing: true };

    pub fn contains(self, channel: Channel) -> bool {
        match channel {
            Channel::Ciphertext => true,
            Channel::Cache => self.cache,
            Channel::Timing => self.timing,
        }
    }
}

impl From<Vec<Channel>> for Channels {
    fn from(list: Vec<Channel>) -> Self {
        Self { cache: list.contains(&Channel::Cache), timing: list.contains(&Channel::Timing) }
    }
}

impl From<Channels> for Vec<Channel> {
    fn from(channels: Channels) -> Self {
        Channel::ALL.into_iter().filter(|channel| channels.contains(*channel)).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Channel {
    Ciphertext,
    Cache,
    Timing,
}

impl Channel {
    pub const ALL: [Self; 3] = [Self::Ciphertext, Self::Cache, Self::Timing];
}

/// All refresh the aligned 64 bits around a secret store. They stay apart because reports and releases
/// record the name, and in those of the last release it says how well they are protected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Fast,
    #[default]
    Enhanced,
    Max,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MaskGenerator {
    #[default]
    Weyl,
    Aes,
    Xorshift,
    Rdrand,
}

/// Which code gets an optimized copy beside its translation by single instructions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Optimize {
    /// The baseline that the optimizer's gains are measured against.
    None,
    /// The code that the profile saw.
    #[default]
    Profiled,
    All,
}

/// Gives an enum the names that it has in files on the command line too.
macro_rules! named_by_serde {
    ($($name:ty),*) => {$(
        impl FromStr for $name {
            type Err = NameError;

            fn from_str(name: &str) -> Result<Self, NameError> {
                Self::deserialize(StrDeserializer::new(name))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(formatter)
            }
        }
    )*};
}
named_by_serde!(Channel, Level, MaskGenerator, Optimize);

/// Where a program's secrets come from, besides `cfx_classify`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secrets {
    /// Absolute paths of files and folders, as the program sees them.
    pub files: Vec<PathBuf>,
    /// Local addresses of sockets whose input is secret: a Unix socket's path, or `tcp:PORT`.
    pub sockets: Vec<String>,
    /// Inherited descriptors whose input is secret.
    pub descriptors: Vec<u32>,
    /// The names of environment variables.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variables: Vec<String>,
    /// Whether `getrandom`, the random devices, `rdrand` and `rdseed` yield secrets.
    pub randomness: bool,
}

impl Default for Secrets {
    fn default() -> Self {
        let (files, sockets, descriptors, variables) = Default::default();
        Self { files, sockets, descriptors, variables, randomness: true }
    }
}

impl Secrets {
    /// What messages call each source but randomness, in the order of the fields.
    pub fn names(&self) -> Vec<String> {
        let files = self.files.iter().map(|file| file.display().to_string());
        let descriptors = self.descriptors.iter().map(|number| format!("descriptor {number}"));
        let variables = self.variables.iter().map(|name| format!("variable {name}"));
        files.chain(self.sockets.iter().cloned()).chain(descriptors).chain(variables).collect()
    }
}
