//! The stores of the thread whose turn it is, until they are judged together.
//!
//! Looking up one state means waiting for memory. Many can be fetched at once. The queue is emptied before
//! every system call, signal and store to shared memory, so no one can tell that the results come late.

use alloc::vec::Vec;

use cfx_journal::records::{Site, StoreClass};

use super::freshness::Attempt;
use super::history::{self, Contents, Outcome};
use crate::counts::count;
use crate::findings::contexts::{Context, ROOT};
use crate::findings::tallies::Tallies;
use crate::platform;

const CAPACITY: usize = 256;

/// The most blocks that one [`cfx_taint::Store`] writes to.
const MOST_BLOCKS: usize = 5;

/// What one store did to one block.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Write {
    pub block: u64,
    pub site: Option<&'static Site>,
    pub before: Contents,
    pub after: Contents,
    /// Only valid in a hardened program.
    pub attempt: Attempt,
    pub class: StoreClass,
    /// Whether the next write is another store's.
    pub is_last: bool,
    pub context: Context,
}

/// The instruction behind a store.
#[derive(Clone, Copy)]
pub struct Writer {
    pub site: &'static Site,
    pub class: StoreClass,
    pub context: Context,
}

impl Writer {
    /// Enters one judged store in the journal.
    #[inline(always)]
    pub fn count(self, outcome: Outcome, tallies: &mut Tallies) {
        let Self { site, class, context } = self;
        count(&site.judged[class as usize]);
        if outcome.repeated {
            count(&site.repeating[class as usize]);
        }
        if outcome.is_unmasked {
            count(&site.unmasked);
        }
        if outcome.repeated && class != StoreClass::KernelCopy {
            count(tallies.repeats(site, context));
        }
    }
}

/// Compiled code adds to it as well, by the three addresses in `writes`.
#[derive(Default)]
pub struct Queue {
    /// The first write of the store that is about to run.
    pub unconcluded: usize,
    pub next: usize,
    /// From here on there may be no room for a store.
    pub limit: usize,
    /// Empty while the queue is closed.
    writes: Vec<Write>,
    pub tallies: Tallies,
}

impl Queue {
    pub fn open(&mut self) {
        let (class, [before, after]) = (StoreClass::Ordinary, [[0; _]; 2]);
        let (site, context, is_last, attempt) = (None, ROOT, false, Attempt::default());
        let blank = Write { block: 0, site, attempt, class, is_last, context, before, after };
        self.writes = alloc::vec![blank; CAPACITY + MOST_BLOCKS];
        let start = self.writes.as_mut_ptr().expose_provenance();
        (self.unconcluded, self.next) = (start, start);
        self.limit = start + CAPACITY * size_of::<Write>();
    }

    pub fn is_open(&self) -> bool {
        !self.writes.is_empty()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.is_open() || self.next == self.writes.as_ptr().addr()
    }

    pub fn is_full(&self) -> bool {
        self.next >= self.limit
    }

    fn position(&self, address: usize) -> usize {
        address.saturating_sub(self.writes.as_ptr().addr()) / size_of::<Write>()
    }

    /// Before a store to a private block. One that is not readable is left out: the store will fault.
    pub fn announce(&mut self, writer: Writer, block: u64, attempt: Attempt) {
        let Writer { site, class, context } = writer;
        let position = self.position(self.next);
        let write = &mut self.writes[position];
        *write =
            Write { block, site: Some(site), attempt, class, is_last: false, context, ..*write };
        if platform::read_bytes(block, &mut write.before) {
            self.next += size_of::<Write>();
        }
    }

    /// The announced store faulted. The states that it found count all the same.
    pub fn cancel(&mut self) {
        let announced = self.position(self.unconcluded)..self.position(self.next);
        self.next = self.unconcluded;
        self.flush();
        for write in &self.writes[announced] {
            history::before(write.block);
            write.attempt.withdraw(write.block);
        }
    }

    /// The announced store has run, if there is one.
    #[inline]
    pub fn conclude(&mut self) {
        if self.unconcluded != self.next {
            let announced = self.position(self.unconcluded)..self.position(self.next);
            self.writes[announced.end - 1].is_last = true;
            for write in &mut self.writes[announced] {
                // SAFETY: the block was readable just before the store, and no other thread has run since.
                write.after = unsafe { (write.block as *const Contents).read_volatile() };
            }
            self.unconcluded = self.next;
        }
    }

    /// Judges the stores so far. An announced one must have run.
    pub fn flush(&mut self) {
        self.conclude();
        if self.is_empty() {
            return;
        }
        let start = self.writes.as_ptr().addr();
        let mut so_far = None::<Outcome>;
        let len = self.position(self.next);
        history::replay(&self.writes[..len], |write, outcome| {
            outcome.into_iter().for_each(|it| so_far.get_or_insert_default().add(it));
            if let (Some(site), Some(outcome)) = (write.site, so_far.take_if(|_| write.is_last)) {
                let writer = Writer { site, class: write.class, context: write.context };
                writer.count(outcome, &mut self.tallies);
            }
        });
        (self.unconcluded, self.next) = (start, start);
    }
}
