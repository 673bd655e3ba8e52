//! Records the instructions that show something of a secret, and under which calls they did.

pub mod calls;
pub mod contexts;
pub mod sightings;
pub mod tallies;
pub mod watchlist;

use cfx_journal::Id;

/// An instruction, or a return address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// 0 for code that is in no file.
    pub file: Id,
    pub offset: u64,
}

impl Place {
    /// Stands for the place under some calls.
    #[inline]
    fn hash(self, context: contexts::Context) -> u64 {
        let key = self.offset ^ self.file << 32 ^ u64::from(context) << 43;
        let product = u128::from(key) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> 64) as u64
    }
}

pub fn start() {
    contexts::start();
}

pub fn after_fork() {
    contexts::after_fork();
    sightings::after_fork();
    tallies::after_fork();
}
