//! What the commands that have no report of their own print as JSON.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::document::Document;
use crate::release::Release;

/// From `init` and `schedule systemd`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Written {
    pub paths: Vec<PathBuf>,
}

impl Document for Written {
    const KIND: &'static str = "list of written files";
    const VERSION: u32 = 1;
}

/// From `stop`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stopped {
    pub guest: String,
    pub simulated: bool,
    /// Not so with `--forget`, after which the guest may go on running.
    pub ended: bool,
    pub warnings: Vec<String>,
}

impl Document for Stopped {
    const KIND: &'static str = "receipt of a stop";
    const VERSION: u32 = 1;
}

/// From `logs`, one on each line. A piece need not end where a line of the output does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPiece {
    pub stream: LogStream,
    /// Bytes that are not UTF-8 become U+FFFD.
    pub text: String,
}

impl Document for LogPiece {
    const KIND: &'static str = "piece of a log";
    const VERSION: u32 = 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogStream {
    Stdout,
    Stderr,
    Console,
}

/// From `release push` and `release pull`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transfer {
    pub repository: String,
    pub folder: PathBuf,
    pub release: Release,
}

impl Document for Transfer {
    const KIND: &'static str = "receipt of a transfer";
    const VERSION: u32 = 1;
}

/// From `release push-drift`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PushedDrift {
    pub repository: String,
    /// All that the registry now has.
    pub events: usize,
}

impl Document for PushedDrift {
    const KIND: &'static str = "receipt of pushed drift";
    const VERSION: u32 = 1;
}

/// From `attest fetch`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collateral {
    pub entries: Vec<Filled>,
}

impl Document for Collateral {
    const KIND: &'static str = "list of cached certificates";
    const VERSION: u32 = 1;
}

/// An entry of the certificate cache that is now genuine and current.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filled {
    pub title: String,
    pub path: PathBuf,
    pub source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Cached,
    Fetched,
    /// Fetched, in place of a damaged entry.
    Repaired,
}

/// From `attest measure`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Measured {
    /// In hex.
    pub measurement: String,
}

impl Document for Measured {
    const KIND: &'static str = "launch measurement";
    const VERSION: u32 = 1;
}

/// From `history`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub events: Vec<Event>,
}

impl Document for History {
    const KIND: &'static str = "history";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// In seconds since 1970.
    pub at: u64,
    /// `USER@MACHINE`
    pub who: String,
    pub what: String,
}

/// From the commands of `key`. Keys are public ones, in hex.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OperatorKey {
    pub path: PathBuf,
    pub key: String,
    /// The same as a SubjectPublicKeyInfo in PEM.
    pub pem: String,
    pub retired: Vec<String>,
    pub encrypted: bool,
}

impl Document for OperatorKey {
    const KIND: &'static str = "operator's key";
    const VERSION: u32 = 1;
}
