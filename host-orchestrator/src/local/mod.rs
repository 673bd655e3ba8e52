//! `harden`, `verify`, `bench` and the run of `audit`, for a program on this machine.

mod bench;
mod build;
mod command;
pub mod exercising;
mod files;
mod harden;
mod outcome;
mod recorded;
pub mod running;
mod secrets;
mod trial;
mod verify;
mod watch;

pub use bench::{Bench, bench};
pub use harden::harden;
pub use verify::verify;
pub use watch::{Watched, watch};
