//! The program's memory: mapping it together with its shadow, and copying to and from it.

pub mod access;
pub mod bulk;
mod mapping;
pub mod owners;
mod ranges;
mod remap;
mod secret;
mod segments;
pub mod shadow;
pub mod shared_objects;
mod stack;
pub mod writable;

pub use mapping::{
    AddressSpace, Request, has_shared_files, has_shared_masks, lock_alone, lock_for_change,
};
pub use remap::is_mapped;
