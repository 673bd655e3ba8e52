//! An instruction that shows something of a secret, named for a reader, and how much it can show.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::closing::DependenceKind;
use crate::settings::Channel;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    #[serde(flatten)]
    pub at: Frame,
    /// The executions that depended on a secret, or that repeated a block.
    pub count: u64,
    pub outcomes: Outcomes,
    pub bits: Bounds,
    /// Most frequent first. One without callers holds the executions whose stacks are not known.
    pub stacks: Vec<Stack>,
    /// The same in another build of the program, if `symbol` is known.
    pub fingerprint: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FindingKind {
    Branch,
    Address,
    Latency,
    Repeat,
}

impl FindingKind {
    pub const ALL: [Self; 4] = [Self::Branch, Self::Address, Self::Latency, Self::Repeat];

    /// The channel that has to be asked for to close it.
    pub fn channel(self) -> Channel {
        match self {
            Self::Branch | Self::Latency => Channel::Timing,
            Self::Address => Channel::Cache,
            Self::Repeat => Channel::Ciphertext,
        }
    }
}

impl From<DependenceKind> for FindingKind {
    fn from(kind: DependenceKind) -> Self {
        match kind {
            DependenceKind::Branch => Self::Branch,
            DependenceKind::Address => Self::Address,
            DependenceKind::Latency => Self::Latency,
        }
    }
}

/// An address in an original file, with what is known of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    pub module: PathBuf,
    pub address: u64,
    /// Where the function starts, by its symbol or its unwind entry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub symbol: Option<String>,
    /// The functions that were inlined into that one here, innermost first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inlined: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
}

impl Frame {
    pub fn module_name(&self) -> String {
        self.module.file_name().unwrap_or(self.module.as_os_str()).to_string_lossy().into_owned()
    }

    /// A function without a symbol is `sub_` and its address, as gdb shows it in a hardened program.
    pub fn function_name(&self) -> Option<String> {
        self.symbol.clone().or_else(|| Some(format!("sub_{:x}", self.function?)))
    }
}

/// As `--public` takes it.
impl fmt::Display for Frame {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}+{:#x}", self.module_name(), self.address)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stack {
    pub count: u64,
    /// Innermost first. Each address lies in the call instruction.
    pub callers: Vec<Frame>,
}

/// How many outcomes of one execution an observer can tell apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcomes {
    /// The sharpest observer: it sees directions, cache lines, cycles and ciphertext blocks.
    pub all: u64,
    /// The observer of pages.
    pub page: u64,
    /// How many such choices one execution makes, as a gather does several.
    pub picks: u64,
}

/// The most bits that each observer learns on the observed paths. `docs/audit.md` has the method.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bounds {
    pub access: f64,
    pub trace: f64,
    pub time: f64,
    pub page: f64,
    pub ciphertext: f64,
    /// All observers together. A threshold is compared with this.
    pub all: f64,
}

impl Bounds {
    /// Stands beside the bounds in every report.
    pub const SCOPE: &str = "The bounds cover the observed paths only: other secrets or inputs may \
        take other paths, and leak more.";
}
