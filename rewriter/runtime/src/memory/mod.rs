//! The program's memory: mapping it together with its shadow, and copying to and from it.

pub mod access;
mod mapping;
mod ranges;
pub mod shadow;
mod stack;

pub use mapping::{AddressSpace, Request};
