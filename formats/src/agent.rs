//! What `cfxctl` asks of a staging guest's agent. Each request gets one reply; [`crate::frames`] carries both.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::listeners::Listeners;
use crate::network::Firewall;

/// The name of the virtio-serial port.
pub const PORT_NAME: &str = "cfx.agent";

/// Where the container sees the folder of [`Request::LoadAnalysis`].
pub const ANALYSIS_FOLDER: &str = "/.cfx/analysis";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Hello,
    /// The attachment is the image's file system, as one tar archive without whiteouts.
    LoadRoot,
    /// The attachment is a file that the container sees, read-only.
    LoadFile(MountedFile),
    /// Gives the container a folder in memory, as a production guest's new volume would be.
    AddVolume {
        path: PathBuf,
        owner: User,
    },
    /// Until then the guest has only its loopback.
    OpenNetwork(Firewall),
    /// The attachment is a tar archive of a folder that the container may write to.
    LoadAnalysis,
    /// The reply's attachment is that folder, as it is now.
    FetchAnalysis,
    /// Starts the container, with what was loaded and without a workload process.
    CreateContainer,
    /// Starts a process in the container, ending the slot's earlier one. The attachment is its input.
    Spawn {
        slot: Slot,
        process: Process,
    },
    /// Answered by [`Reply::Ended`] or, once the time has passed, [`Reply::Running`].
    Wait {
        slot: Slot,
        milliseconds: u32,
    },
    /// Answered by [`Reply::Output`]. `from` counts the bytes that the caller already has.
    ReadOutput {
        slot: Slot,
        stream: Stream,
        from: u64,
    },
    /// Answered by [`Reply::Listeners`].
    ListListeners,
    /// Sends `signal` to the main process, then SIGTERM to the others, and gives each step the grace
    /// period. Answered by [`Reply::Stopped`].
    StopContainer {
        signal: i32,
        grace_seconds: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Failed(String),
    Running,
    Ended(Outcome),
    /// The attachment holds the stream's bytes up to offset `end`, as far as the agent still has them.
    Output {
        end: u64,
    },
    Listeners(Listeners),
    /// `killed` names the processes that outlasted the grace period.
    Stopped {
        killed: Vec<String>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Slot {
    /// The workload's own command.
    Main,
    /// An exercise or a readiness check.
    Helper,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub executable: PathBuf,
    /// With `argv[0]`.
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub directory: PathBuf,
    pub user: User,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountedFile {
    pub path: PathBuf,
    pub owner: User,
    pub mode: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// The exit status, or 128 plus the number of the fatal signal.
    pub status: i32,
    pub stdout_sha256: String,
}
