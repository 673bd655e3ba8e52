//! Notices threads or processes that race, with plain instructions, on a granule that takes masked stores.
//!
//! A thread is *in step* with all that happened before its last blocking system call, or its last atomic
//! instruction on a word that others use too. It races if, without getting in step again, it touches a
//! word after each of two such stores by others. One store is no evidence: it may have been published.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use cfx_journal::records::Site;
use cfx_taint::ones;

use super::shadow;
use crate::commons::mix;
use crate::process::process;

const TABLE_SIZE: usize = 1 << 14;
const SUSPECTS: usize = 64;

/// In place of a thread: more than one.
const SEVERAL: u64 = u64::MAX;

static HAS_COMPANY: AtomicBool = AtomicBool::new(false);

/// Sets this process's private words apart from those of others.
static SALT: AtomicU64 = AtomicU64::new(0);

/// A word displaces another with the same position. That, and updates that cross, can only hide a race.
#[repr(C)]
pub struct RaceTables {
    stores: [LastStore; TABLE_SIZE],
    atomics: [AtomicWord; TABLE_SIZE],
}

#[repr(C, align(64))]
struct LastStore {
    word: AtomicU64,
    thread: AtomicU64,
    time: AtomicU64,
    /// Tells the stores to the word apart.
    serial: AtomicU64,
    /// The bytes that get a new mask.
    bytes: AtomicU64,
    site: AtomicU64,
}

#[repr(C)]
struct AtomicWord {
    word: AtomicU64,
    user: AtomicU64,
}

/// A store by another thread, which this one has met while not in step with it.
#[derive(Clone, Copy, Default)]
struct Suspect {
    word: u64,
    serial: u64,
    in_step_at: u64,
}

pub struct Racer {
    thread: u64,
    in_step_at: u64,
    /// The word of an atomic instruction that is about to run.
    pub atomic: Option<u64>,
    suspects: [Suspect; SUSPECTS],
}

/// At the start of a process, and in the child of a fork.
pub fn start() {
    SALT.store(mix(process().commons.tick()), Relaxed);
}

/// The process has a second thread or shared memory. A hardened run tells nothing more than the original's.
pub fn expect_company() {
    HAS_COMPANY.store(!process().is_hardened, Relaxed);
}

#[inline]
pub fn are_possible() -> bool {
    HAS_COMPANY.load(Relaxed)
}

/// The aligned eight bytes around an address, by a name that is the same for all who share them.
fn word_at(address: u64) -> u64 {
    let address = address & !7;
    mix(shadow::shared_address(address).unwrap_or_else(|| address ^ SALT.load(Relaxed)))
}

/// The bytes of an access that lie in the word where it starts.
fn bytes_of(address: u64, len: u32) -> u64 {
    ones(len) << (address % 8) & 0xff
}

impl Racer {
    pub fn new() -> Self {
        let now = process().commons.tick();
        Self {
            thread: now,
            in_step_at: now,
            atomic: None,
            suspects: [Suspect::default(); SUSPECTS],
        }
    }

    pub fn get_in_step(&mut self) {
        self.in_step_at = process().commons.tick();
    }

    /// After the instruction, because until then the lock's holder may have gone on storing.
    #[inline]
    pub fn conclude_atomic(&mut self) {
        if let Some(address) = self.atomic {
            self.atomic = None;
            self.use_atomic(word_at(address));
        }
    }

    fn use_atomic(&mut self, word: u64) {
        let entry = &process().commons.races.atomics[word as usize % TABLE_SIZE];
        if entry.word.swap(word, Relaxed) != word {
            entry.user.store(self.thread, Relaxed);
        } else if entry.user.load(Relaxed) == self.thread {
            return;
        } else {
            entry.user.store(SEVERAL, Relaxed);
        }
        self.get_in_step();
    }

    /// Notes a plain load or store. Returns the store that it races with.
    pub fn touch(&mut self, address: u64, len: u32) -> Option<&'static Site> {
        let word = word_at(address);
        let last = &process().commons.races.stores[word as usize % TABLE_SIZE];
        if last.word.load(Relaxed) != word
            || last.thread.load(Relaxed) == self.thread
            || last.time.load(Relaxed) < self.in_step_at
            || last.bytes.load(Relaxed) & bytes_of(address, len) == 0
        {
            return None;
        }
        let (serial, site) = (last.serial.load(Relaxed), last.site.load(Relaxed));
        let suspect = Suspect { word, serial, in_step_at: self.in_step_at };
        let earlier = core::mem::replace(&mut self.suspects[word as usize % SUSPECTS], suspect);
        ((earlier.word, earlier.in_step_at) == (word, self.in_step_at) && earlier.serial != serial)
            .then(|| process().journal.get::<Site>(site).map(|entry| entry.fields))?
    }

    /// Notes a store that will be masked. Only its first word is watched.
    pub fn mask(&self, address: u64, len: u32, site: &Site) {
        let (process, word) = (process(), word_at(address));
        let start = address & !(process.granule - 1);
        let len = (address - start + u64::from(len)).next_multiple_of(process.granule);
        let last = &process.commons.races.stores[word as usize % TABLE_SIZE];
        last.thread.store(self.thread, Relaxed);
        last.time.store(process.commons.now(), Relaxed);
        last.serial.store(last.serial.load(Relaxed).wrapping_add(1), Relaxed);
        last.bytes.store(bytes_of(start, len as u32), Relaxed);
        last.site.store(process.journal.id_of(site), Relaxed);
        last.word.store(word, Relaxed);
    }
}
