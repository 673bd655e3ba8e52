//! From the bytes of an ELF file to its segments, unwind entries and instructions.

mod call_sites;
pub mod discover;
pub mod index;
pub mod linkage;
mod marks;
pub mod module;
pub mod origins;
pub mod unwind;
