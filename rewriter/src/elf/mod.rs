//! Reading the original file and writing the hardened one.

pub mod input;
pub mod linkage;
pub mod origins;
pub mod output;
