//! The moments at which a secret steers what the host can see: a branch, an address or a latency.

mod addresses;
mod operands;

pub use self::addresses::Access;
pub use self::operands::holds;
pub(crate) use self::operands::{Condition, Counter, Steered, Watch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sighting {
    Branch {
        is_taken: bool,
        target: u64,
        next: u64,
    },
    /// An indirect jump or call.
    Jump {
        target: u64,
    },
    /// A taken guard is a [`Self::Branch`].
    UntakenGuard,
    Access(Access),
    /// `repetitions` is the count of a string instruction, and otherwise 0.
    SlowOperands {
        repetitions: u64,
    },
}
