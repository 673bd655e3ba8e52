//! The commands that stand beside the main flow. `harden` and `verify` are in [`crate::local`] and
//! [`crate::workload`], and those for production guests in [`crate::fleet::commands`].

pub mod attest;
pub mod audit;
pub mod builds;
pub mod doctor;
pub mod drift;
pub mod init;
pub mod locate;
pub mod manual;
pub mod report;
pub mod schedule;
pub mod trust;
