//! Closes the cache channel: an access whose address depends on a secret touches every element of its table.

mod emit;
mod plan;
mod shape;
mod stretches;

pub use emit::{Routines, Scanning, forget_tables};
pub use plan::Scans;
pub use stretches::Stretches;
#[cfg(test)]
pub use {
    emit::TableSlot,
    plan::is_scannable,
    shape::{Base, Scan, Start},
};
