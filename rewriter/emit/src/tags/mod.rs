//! Which registers are secret: what is known of that, how each instruction changes it, and the code that
//! keeps track where nothing is known.

pub(crate) mod dynamic;
mod knowledge;
pub(crate) mod loads;
pub mod rules;
mod shuffles;
mod slots;
mod transitions;

pub use knowledge::{Knowledge, Secrecy};
pub use rules::Flow;
pub use slots::{Lanes, Slot, Slots};
pub use transitions::{conform, correction, store_known};

use crate::Address;

/// The tags of a value that is to be stored.
#[derive(Clone, Copy, Debug)]
pub enum Tag {
    Public,
    Secret,
    /// The low bits there, one for each byte.
    In(Address),
}

impl Tag {
    /// Those of `size` bytes from the start of a slot. More than 16 go on in a vector's high half.
    pub fn of(e: &mut crate::Emitter, slot: Slot, size: usize) -> Self {
        let slots = slot.covering(size);
        match e.known.secrecy(slots) {
            Secrecy::Public => Self::Public,
            Secrecy::Secret => Self::Secret,
            Secrecy::Unknown => {
                store_known(e, slots);
                Self::In(slot.address())
            }
        }
    }
}
