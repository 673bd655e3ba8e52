//! Which input is secret: what the operator has named, randomness, and what comes back from a file, pipe or
//! socket pair to which a hardened process has written a secret.

mod descriptors;
pub mod handover;
mod ledger;
mod memory_file;
mod rules;

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use cfx_abi::manifest::Kind;
use linux_raw_sys::general::GRND_NONBLOCK;

use descriptors::{Descriptor, Object};
pub use descriptors::{
    copied, created, forget, inode_key, is_regular_file, kind, opened, paired, status_at,
    status_of, stop_caching_descriptors,
};
use rules::RULES;
pub use rules::start;

use crate::linux::Result;
use crate::syscalls::Buffer;

/// Where a call's bytes come from.
#[derive(Clone, Copy)]
pub enum Input {
    Public,
    Secret,
    /// From a descriptor. What an attacker sends may count as secret too.
    SecretObject {
        lane: u64,
    },
    /// It may turn out secret while the call waits. `position` is `None` for the descriptor's own.
    Undecided {
        number: u32,
        descriptor: Descriptor,
        position: Option<u64>,
    },
}

/// The lanes before this are for secrets that come from no descriptor.
const FIRST_SHARED_LANE: u64 = 4;
const SHARED_LANES: u64 = 12;

fn shared_lane(number: u64) -> u64 {
    FIRST_SHARED_LANE + u64::from(number as u32) % SHARED_LANES
}

/// Keys are read early, so the first secret objects each keep a lane to themselves.
fn own_lane(key: u64) -> Option<u64> {
    static OWNERS: [AtomicU64; 12] = [const { AtomicU64::new(0) }; _];
    let claims = |owner: &AtomicU64| {
        key != 0
            && (owner.load(Relaxed) == key
                || owner.compare_exchange(0, key, Relaxed, Relaxed).is_ok())
    };
    OWNERS.iter().position(claims).map(|index| FIRST_SHARED_LANE + SHARED_LANES + index as u64)
}

impl Input {
    pub fn from_descriptor(number: u64, position: Option<u64>) -> Self {
        let descriptor = Descriptor::for_transfer(number as u32);
        match descriptor.object {
            Object::Memory => Self::Undecided { number: number as u32, descriptor, position },
            _ if descriptor.yields_secrets() => Self::SecretObject {
                lane: own_lane(descriptor.key).unwrap_or_else(|| shared_lane(number)),
            },
            Object::Other => Self::Public,
            _ => Self::Undecided { number: number as u32, descriptor, position },
        }
    }

    /// `getrandom`
    pub fn from_randomness(address: u64, length: u64, flags: u64, stack_pointer: u64) -> Self {
        /// A buffer this close to the stack pointer is a local variable.
        const STACK_REACH: u64 = 1 << 20;
        static MALLOC_HAS_KEY: AtomicBool = AtomicBool::new(false);
        // glibc's malloc draws eight bytes without blocking, once, into a static variable. It stores them
        // in every freed chunk, which would make the whole heap secret.
        let is_for_malloc = (length, flags as u32) == (8, GRND_NONBLOCK)
            && address.abs_diff(stack_pointer) > STACK_REACH
            && !MALLOC_HAS_KEY.swap(true, Relaxed);
        if !is_for_malloc && RULES.lock().has(Kind::SecretRandomness) {
            Self::Secret
        } else {
            Self::Public
        }
    }

    /// Which of the bounce buffer's places for secrets the bytes go to, if any. A stream may bring a key or an
    /// attacker's guesses, and which is known only afterwards.
    pub fn lane(self) -> Option<u64> {
        match self {
            Self::Public => None,
            Self::Secret => Some(0),
            Self::SecretObject { lane } => Some(lane),
            Self::Undecided { descriptor, .. } if descriptor.object == Object::File => None,
            Self::Undecided { number, .. } => Some(shared_lane(number.into())),
        }
    }

    /// After the call: whether these bytes, which it has read, are secret.
    pub fn settle(self, read: Buffer) -> Result<bool> {
        Ok(match self {
            Self::Public => false,
            Self::Secret | Self::SecretObject { .. } => true,
            Self::Undecided { number, descriptor, position } => {
                descriptor.object == Object::Memory && memory_file::unmask(number, position, read)?
                    || descriptor.yields_secrets()
            }
        })
    }
}

/// Must come before bytes are written to a descriptor, since a reader may run at once.
pub fn before_writing(
    number: u64,
    position: Option<u64>,
    length: u64,
    is_secret: bool,
) -> Result<()> {
    let descriptor = Descriptor::for_transfer(number as u32);
    if descriptor.object == Object::Memory {
        memory_file::check_write(number as u32, position, length, is_secret)?;
    }
    if is_secret {
        descriptor.note_secret();
    }
    Ok(())
}

/// For a call in which the kernel copies from one descriptor to another.
pub fn note_transfer(from: u64, to: u64) {
    let [from, to] = [from, to].map(|number| Descriptor::for_transfer(number as u32));
    if from.yields_secrets() {
        to.note_secret();
    }
}

/// Whether it may be [shared memory with masks](crate::memory::shared_objects).
pub fn is_marked(number: u64) -> bool {
    Descriptor::of(number as u32).object == Object::Marked
}

/// Whether a mapping of this file must be a private copy under masks.
pub fn is_mapped_as_secret(number: u64, is_shared: bool) -> bool {
    let descriptor = Descriptor::of(number as u32);
    descriptor.object == Object::File
        && if is_shared {
            descriptor.is_source && descriptors::may_be_key(number as u32)
        } else {
            descriptor.yields_secrets()
        }
}
