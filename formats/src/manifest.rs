//! What `verify` needs to know about a program that was hardened on this machine.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::document::Document;
use crate::settings::Secrets;
use crate::workload::{CommandLine, Ready};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub invocation: Invocation,
    pub exercising: Option<Exercising>,
    pub secrets: Secrets,
    /// The program's launcher, relative to the folder.
    pub launcher: PathBuf,
    /// The file that holds the standard input, if the command read any and it was not secret.
    pub input: Option<PathBuf>,
    /// Files that the arguments name and that the command created.
    pub created_files: Vec<PathBuf>,
    /// The SHA-256 of every shipped file, by its path relative to the folder.
    pub files: BTreeMap<PathBuf, String>,
}

impl Manifest {
    pub const FILE_NAME: &str = "manifest.json";
}

impl Document for Manifest {
    const KIND: &'static str = "manifest";
    const VERSION: u32 = 1;
}

/// One command line. Of its environment only the library path is kept: the rest may hold secrets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invocation {
    /// Absolute, and possibly a symbolic link.
    pub program: PathBuf,
    /// `argv[0]`.
    pub name: Argument,
    pub arguments: Vec<Argument>,
    pub working_folder: PathBuf,
    pub library_path: Option<String>,
}

/// What is done to a command besides starting it. The words mean what they mean in a workload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exercising {
    /// With none, the exercises begin when the command has ended or gone into the background.
    pub ready: Vec<Ready>,
    pub exercises: Vec<CommandLine>,
    pub stop_signal: i32,
    /// Where the exercises run.
    pub working_folder: PathBuf,
}

/// In JSON a string, or an array of bytes where it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Spelling", into = "Spelling")]
pub struct Argument(pub OsString);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Spelling {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<Spelling> for Argument {
    fn from(spelling: Spelling) -> Self {
        match spelling {
            Spelling::Text(text) => Self(text.into()),
            Spelling::Bytes(bytes) => Self(OsString::from_vec(bytes)),
        }
    }
}

impl From<Argument> for Spelling {
    fn from(argument: Argument) -> Self {
        argument.0.into_string().map_or_else(|bytes| Self::Bytes(bytes.into_vec()), Self::Text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_keep_their_bytes() {
        let arguments = [b"caf\xc3\xa9".to_vec(), vec![0xff]].map(OsString::from_vec).map(Argument);
        let json = serde_json::to_string(&arguments).unwrap();
        assert_eq!(json, r#"["café",[255]]"#);
        assert_eq!(serde_json::from_str::<Vec<Argument>>(&json).unwrap(), arguments);
    }
}
