//! `harden` and `verify` for a program on this machine.

mod arguments;
mod capture;
mod comparison;
pub mod exercising;
mod family;
mod harden;
mod input;
pub mod keeper;
mod pass;
mod process;
mod profiles;
mod readiness;
mod secrets;
mod set_aside;
mod stale_sockets;
mod trial;
mod verify;
mod written_files;

pub use harden::harden;
pub use verify::verify;
