//! How secrecy flows through each x86-64 instruction.
//!
//! A [`Rule`] is derived once from an instruction's bytes and applied at each execution. Taint is a
//! bit mask with one bit for each byte, lowest byte first.

#![no_std]

extern crate alloc;

mod address;
mod apply;
mod comparison;
pub mod compile;
mod conditions;
mod derive;
mod lanes;
mod machine;
mod masked;
mod memo;
mod merge;
mod pointers;
mod registers;
mod rule;
mod sightings;
mod sizes;
mod steps;
mod strings;
pub mod xsave;

pub use machine::{Machine, Memory, Store};
pub use memo::{Memo, Run};
pub use registers::{Cell, Registers, ones};
pub use rule::Rule;
pub use sightings::{Access, Sighting, holds};
