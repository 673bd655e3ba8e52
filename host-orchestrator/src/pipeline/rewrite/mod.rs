//! From a plan to hardened files in a folder.

pub mod cache;
mod statistics;
pub mod store;
