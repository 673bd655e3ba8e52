//! Lays translated code out, describes it to debuggers, and appends it all to the file.

mod debugging;
pub mod eager;
mod fragments;
pub mod launcher;
pub mod output;
mod sections;
mod symbols;
pub mod translation;
mod unwind;
