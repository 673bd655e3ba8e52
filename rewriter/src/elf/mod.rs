//! Reading the original file and writing the hardened one.

mod debugging;
pub mod eager;
mod exports;
pub mod input;
pub mod linkage;
mod marks;
pub mod origins;
pub mod output;
pub mod sections;
mod symbols;
