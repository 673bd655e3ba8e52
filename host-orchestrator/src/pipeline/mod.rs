//! From a profile to hardened files and a report, for this machine and for unpacked images alike.
//!
//! In order: [`linking::Linker::preflight`], [`plan::Plan::new`], [`store::Store::write`],
//! [`findings::verification`], [`findings::report`] and [`summary`].

pub mod cache;
pub mod findings;
pub mod linking;
pub mod plan;
mod plugins;
pub mod refusals;
pub mod root;
mod search_path;
pub mod store;
pub mod summary;
