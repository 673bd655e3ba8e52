//! Loads that unmask, and stores that mask just what is tagged.

pub mod claims;
pub mod load;
pub mod masks;
mod routines;
mod store;
mod widen;

pub use masks::MaskShare;
pub use routines::routines;
pub(crate) use routines::{Routine, Routines, call};
pub use store::{Store, Value, clear_mask};
pub use widen::store_under;
