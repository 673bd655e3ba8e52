//! From a profile to hardened files and a report, for this machine and for unpacked images alike.
//!
//! In order: [`linking::Linker::preflight`] and [`plan::Plan::new`]; in each of the [`rounds`],
//! [`store::Store::write`] and [`findings::verification`]; then [`findings::report`].

mod abilities;
pub mod cache;
pub mod drift;
mod fates;
pub mod findings;
mod learning;
pub mod linking;
pub mod origins;
pub mod plan;
mod plugins;
pub mod recheck;
pub mod refusals;
pub mod root;
pub mod rounds;
mod search_path;
mod sparing;
mod statistics;
pub mod store;
