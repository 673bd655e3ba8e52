//! A picture of the blocks that one run stored secrets in, over time.

use serde::{Deserialize, Serialize};

/// Drawn from a sample of the stores. `docs/formats.md` has the method.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timeline {
    /// The writes of secrets to blocks, which are the picture's clock.
    pub writes: u64,
    /// The blocks in the sample.
    pub blocks: u64,
    /// Neighbouring blocks share a row, from the lowest address on. Each character is one of the three
    /// below, and stands for an equal share of `writes`.
    pub rows: Vec<String>,
}

impl Timeline {
    pub const IDLE: char = '.';
    /// Only states that the blocks had not had before.
    pub const FRESH: char = 'o';
    pub const REPEATED: char = 'x';
}
