//! `harden`, `verify`, `bench` and the run of `audit`, for a program on this machine.

mod arguments;
mod bench;
mod build;
mod capture;
mod command;
mod comparison;
pub mod exercising;
mod family;
mod harden;
mod input;
pub mod keeper;
mod pass;
mod process;
pub mod profiles;
mod readiness;
mod recorded;
mod secrets;
mod set_aside;
mod stale_sockets;
mod trial;
mod usage;
mod verify;
mod watch;
mod written_files;

pub use bench::{Bench, bench};
pub use harden::harden;
pub use verify::verify;
pub use watch::{Watched, watch};
