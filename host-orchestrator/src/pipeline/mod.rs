//! From a profile to hardened files and a report, for this machine and for unpacked images alike.
//!
//! A [`stage`] runs the programs. In a [`build`], [`profiles`] and [`drift`] add to the analysis, and [`plan`]
//! chooses the files. Each of the [`rounds`] then goes through [`rewrite`] and the comparison of
//! [`outputs`] to a [`verdict`].

pub mod build;
pub mod drift;
pub mod outputs;
pub mod plan;
pub mod profiles;
pub mod rewrite;
pub mod rounds;
pub mod stage;
pub mod verdict;
