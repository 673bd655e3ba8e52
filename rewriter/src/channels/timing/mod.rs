//! Closes the timing channel: no secret decides which instructions run, or how long a division takes.

mod choice;
mod divide;
mod plan;
mod writer;

pub use divide::{divide, is_division};
pub use plan::Plan;
pub use writer::Entrances;
