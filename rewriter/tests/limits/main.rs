//! The rewriter's time and memory stay in proportion to its input, however large or damaged that is.

#![cfg(test)]

mod fuzzing;
mod meter;
mod scaling;
