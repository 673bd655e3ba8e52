//! The program's memory: mapping it together with its shadow, and copying to and from it.

pub mod access;
pub mod bulk;
mod mapping;
mod ranges;
mod remap;
mod secret;
mod segments;
pub mod shadow;
mod stack;
pub mod writable;

pub use mapping::{AddressSpace, Request, has_shared_files, has_shared_masks};
pub use remap::is_mapped;
