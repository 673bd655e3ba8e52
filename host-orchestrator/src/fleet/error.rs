//! What can go wrong with the fleet.

use std::io;
use std::path::{Path, PathBuf};

use cfx_attestation::{authority, collateral, measure, report, simulated, x509};
use cfx_channel::keys;
use cfx_formats::document::DocumentError;
use cfx_formats::frames::FrameError;
use cfx_formats::kernel::RegisterProtection;

use super::state::is_damage;
use crate::guest;
use crate::hosts;
use crate::system::interrupt::Interrupted;
use crate::system::output_folder;
use crate::terminal::failure::Failure;
use crate::terminal::quoted;
use crate::workload;

const MEND_DATABASE: &str = "guests and volumes are not harmed. Restore fleet.sqlite from a backup, or \
    move it away and adopt each guest with `cfxctl enroll vm NAME --workload FILE`";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0:?} cannot be a guest's name; use up to 63 letters, digits, dots, dashes and underscores, \
         starting with a letter or a digit"
    )]
    BadName(String),
    #[error("there is no home folder to keep the fleet's state in; set CFX_STATE_DIR")]
    NoStateFolder,
    #[error("cannot use {path}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error(
        "cannot read the operator's key {path}: {cause}; the guests obey no other, so restore it from \
         a backup, or name it in CFX_OPERATOR_KEY"
    )]
    NoKey { path: PathBuf, cause: io::Error },
    #[error(
        "it needs the operator's key {key}, which is not in {path}; restore that file from a backup"
    )]
    OtherKey { key: String, path: PathBuf },
    #[error(
        "the operator's key needs a passphrase; set CFX_PASSPHRASE_COMMAND to a command that prints it"
    )]
    NoPassphrase,
    #[error("CFX_PASSPHRASE_COMMAND gives no passphrase: {0}")]
    Passphrase(io::Error),
    #[error("cannot use the fleet's database: {}", with_remedy(.0))]
    Database(#[from] rusqlite::Error),
    #[error("the fleet's database {path} is damaged ({cause}); {MEND_DATABASE}")]
    DamagedDatabase { path: PathBuf, cause: rusqlite::Error },
    #[error(
        "the fleet's database has lost the records of: {}. They may still run. Restore fleet.sqlite from \
         a backup, or adopt each with `cfxctl enroll vm NAME --workload FILE`, or end it with `cfxctl stop NAME`",
        .0.join(", ")
    )]
    Strays(Vec<String>),
    #[error(
        "the workload {old} has moved to {new}, and there are guests under both paths; stop those of one"
    )]
    TwoWorkloads { old: PathBuf, new: PathBuf },
    #[error("the volume {path} of {guest} {problem}")]
    Volume { guest: String, path: PathBuf, problem: String },
    /// Any other request that cannot be met.
    #[error("{0}")]
    Unfit(String),
    #[error(
        "the fleet's database has version {found}, and this cfx reads up to {supported}; upgrade cfx"
    )]
    NewerDatabase { found: usize, supported: usize },
    #[error("another cfxctl is working on {0}; try again when it has finished")]
    Busy(String),
    #[error("the guest {0} is running already; stop it with: cfxctl stop {0}")]
    Running(String),
    #[error("there is no guest named {0}; `cfxctl status` lists them")]
    Unknown(String),
    #[error("the guest {0} is down; its console is in: cfxctl logs --console {0}")]
    Down(String),
    #[error(
        "the guest {name} runs no release; finish its rollout with: cfxctl rollout --resume --workload {}",
        quoted(.workload)
    )]
    NoRelease { name: String, workload: PathBuf },
    #[error("{} has no guests; start one with: cfxctl enroll vm NAME --workload {}", .0.display(), quoted(.0))]
    NoGuests(PathBuf),
    #[error(
        "a rollout of {path} is unfinished; end it with `cfxctl rollout --resume --workload {word}` \
         or `cfxctl rollback --workload {word}`",
        path = .0.display(),
        word = quoted(.0)
    )]
    Unfinished(PathBuf),
    #[error("{0} names no registry; set rollout.registry in it")]
    NoRegistry(PathBuf),
    #[error("{repository} has no release; push one with: cfxctl release push --workload {}", quoted(.workload))]
    Unpublished { repository: String, workload: PathBuf },
    #[error("{0} has no unfinished rollout")]
    NothingToResume(PathBuf),
    #[error("{0} has no earlier release to go back to, since no rollout has replaced one")]
    NeverReplaced(PathBuf),
    #[error("{0} has no such earlier release; it has: {1}")]
    NoEarlierRelease(PathBuf, String),
    #[error("{0} has changed since it was stored; roll out the release's folder again")]
    Damaged(PathBuf),
    #[error("the release was verified in a simulated guest; harden it on an SEV-SNP host")]
    SimulatedRelease,
    #[error("{0} is an SEV-SNP guest, so guest.simulate and CFX_SIMULATE must not be set")]
    WouldSimulate(String),
    #[error(
        "the guest's kernel reports {}, so it gets no production secret; remove guest.kernel from \
         the workload, or name a kernel from `cfxctl kernel build`",
        .0.describe()
    )]
    Unprotected(RegisterProtection),
    #[error("the guest's agent does not answer, or its answer was changed on the way: {0}")]
    Link(#[from] FrameError),
    #[error("{cause}; {console}")]
    Lost { cause: Box<Error>, console: String },
    #[error("the guest refuses: {0}")]
    Refused(String),
    #[error("the guest's agent gave an answer that does not fit the request")]
    Unexpected,
    #[error("the guest's report is refused:\n  {0}")]
    Distrusted(String),
    /// The first line may be recorded. The workload's own words follow it.
    #[error("{0}")]
    Unhealthy(String),
    /// Any other check that was made and failed.
    #[error("{0}")]
    Failed(String),
    #[error("{0} names its hosts in attestation.chip_ids; change that list, and roll it out")]
    ListedChips(PathBuf),
    #[error("{0} is not one of the workload's hosts; `cfxctl trust show` lists them")]
    UnknownHost(String),
    #[error(transparent)]
    Demand(#[from] cfx_attestation::verify::BadDemand),
    #[error(transparent)]
    Report(#[from] report::Error),
    #[error(transparent)]
    Collateral(#[from] collateral::Error),
    #[error(transparent)]
    Certificate(#[from] x509::Error),
    #[error(transparent)]
    Authority(#[from] authority::Error),
    #[error(transparent)]
    Simulation(#[from] simulated::Error),
    #[error(transparent)]
    Measure(#[from] measure::Error),
    #[error(transparent)]
    Key(#[from] keys::Error),
    #[error(transparent)]
    Document(#[from] DocumentError),
    #[error(transparent)]
    Host(#[from] hosts::Error),
    #[error(transparent)]
    Boot(#[from] guest::Error),
    #[error(transparent)]
    Workload(#[from] workload::Error),
    #[error(transparent)]
    Output(#[from] output_folder::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

fn with_remedy(error: &rusqlite::Error) -> String {
    if is_damage(error) { format!("{error}; {MEND_DATABASE}") } else { error.to_string() }
}

impl Error {
    pub(super) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        let path = path.to_owned();
        |cause| Self::File { path, cause }
    }

    /// Without the workload's output or the guest's console, which do not belong in the records.
    pub(super) fn headline(&self) -> String {
        match self {
            Self::Lost { cause, .. } => cause.headline(),
            Self::Unhealthy(text) => text.split("; its output ends").next().unwrap_or(text).into(),
            other => other.to_string().replace("\n ", ""),
        }
    }

    /// Whether a guest that is up gave no usable answer.
    pub(super) fn is_silence(&self) -> bool {
        matches!(self, Self::Link(_) | Self::Refused(_) | Self::Host(hosts::Error::Connect(_)))
    }

    pub fn into_failure(self) -> Failure {
        match self {
            Self::Distrusted(_) | Self::Unhealthy(_) | Self::Failed(_) => {
                Failure::check_failed(self)
            }
            _ => Failure::refused(self),
        }
    }
}
