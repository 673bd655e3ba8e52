//! `harden` and `verify` for a program on this machine.

mod arguments;
mod comparison;
mod harden;
mod input;
mod process;
mod profiles;
mod secrets;
mod set_aside;
mod trial;
mod verify;
mod written_files;

pub use harden::harden;
pub use verify::verify;
