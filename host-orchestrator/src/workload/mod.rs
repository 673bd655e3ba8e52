//! Workloads: from `workload.toml` through the staging guest to a release.

mod accounts;
pub mod container;
mod exercise;
pub mod file;
mod harden;
pub mod launch;
pub mod original;
pub mod readiness;
pub mod release;
pub mod staging;
mod trial;
mod verify;
mod witnessed;

use std::io;
use std::path::PathBuf;

use cfx_formats::workload::{Source, WorkloadError};

pub use self::harden::{Hardening, PROFILE, harden, harden_into};
pub use self::verify::verify;
use crate::system::interrupt::Interrupted;
use crate::{guest, hosts, oci};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("{0} does not exist; name a workload with --workload, or write one with `cfxctl init`")]
    Missing(PathBuf),
    #[error("the path {0} is not UTF-8, which a release cannot record; rename the file or folder")]
    PathEncoding(PathBuf),
    #[error("{path}: attestation.{key}: {cause}")]
    Demand { path: PathBuf, key: &'static str, cause: String },
    #[error("{path}: {cause}")]
    Invalid { path: PathBuf, cause: WorkloadError },
    #[error(
        "cannot read {from}, the {stage} value of {path}: {cause}; make it readable there, or \
         correct `{stage}`, which starts at the workload's folder"
    )]
    Value { path: PathBuf, stage: file::Stage, from: Source, cause: io::Error },
    #[error("the {stage} value of the variable {name} {fault}")]
    BadVariable { name: String, stage: file::Stage, fault: &'static str },
    #[error("the file {0} needs a `production` value")]
    NoProductionValue(PathBuf),
    #[error(
        "the secret {0} is the same in staging and production; staging needs a throwaway value"
    )]
    SameSecret(PathBuf),
    #[error("the image {name}: {cause}")]
    Image { name: String, cause: oci::Error },
    #[error("the image is hardened already; name the original one")]
    AlreadyHardened,
    #[error("the image has no {kind} named {name}; set `user` to one that it has, or to a number")]
    NoSuchAccount { kind: &'static str, name: String },
    #[error(
        "the image's stop signal {0} is not one that cfx knows; build the image with another STOPSIGNAL"
    )]
    StopSignal(String),
    #[error("the image has no command; set `command` in the workload")]
    NoCommand,
    #[error(
        "the image has no executable file {0}; give its path in the image, or add it to the image"
    )]
    NoProgram(String),
    #[error("the image has no /bin/sh to run `{0}`; write the command as a list of words")]
    NoShell(String),
    #[error("the script {script} needs {interpreter}, which the image cannot run")]
    NoInterpreter { script: PathBuf, interpreter: String },
    /// The workload itself failed or hung.
    #[error("{0}")]
    Misbehaved(String),
    #[error(
        "the secret {0} was never read; exercise the workload so that it is, or correct its name"
    )]
    UnreadSecret(String),
    #[error("no program handled a secret; name the workload's secrets under [secrets]")]
    NoSecret,
    #[error(
        "a release is verified with its workload's secrets and exercises; change those instead"
    )]
    VerifyOptions,
    #[error("{0}")]
    Release(release::Problem),
    #[error("cannot move the analysis between this machine and the guest: {0}")]
    Transfer(io::Error),
    #[error(transparent)]
    Analyzer(#[from] cfx_analyzer::Error),
    #[error(transparent)]
    Guest(#[from] guest::Error),
    #[error(transparent)]
    Host(#[from] hosts::Error),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}
