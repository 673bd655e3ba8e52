//! From what the runs showed to a verdict, and the fate of each finding.

mod abilities;
pub(super) mod fates;
pub mod findings;
pub mod origins;
pub mod recheck;
pub mod suspects;
