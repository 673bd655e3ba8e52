//! Starts, feeds, measures and ends the processes of a command.

pub mod capture;
pub mod family;
pub mod input;
pub mod keeper;
pub mod pass;
pub mod process;
pub mod readiness;
pub mod usage;
