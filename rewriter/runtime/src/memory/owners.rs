//! Whose the masks of each writable page are, while threads run in [parallel](crate::turns).
//!
//! They are one domain's alone, or *frozen*: all may read them and none may write them. Every store that is
//! not the original one writes a mask first, so a frozen page sees only loads and plain stores of public data.
//! All that changes an owner runs while the other threads are stopped.
//!
//! Masks that processes share are always frozen, so they are written only while all others are stopped. Private
//! ones need no keys until the process has a second thread.

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use cfx_abi::layout::{ARENA, PAGE, SHADOW_BASE};
use linux_raw_sys::errno::ENOMEM;

use super::ranges::RangeSet;
use super::shadow;
use crate::linux::{Errno, Result};
use crate::mutex::Mutex;
use crate::turns::keys::{self, DOMAINS};

/// Each run of pages may split a mapping in three, and the kernel allows a process 65,530 mappings.
const MOST_RUNS: usize = 512;

/// The most that is claimed ahead of a thread that works its way through memory.
const LONGEST_STRIDE: u64 = 16 << 20;
const STRIDE_GROWTH: u64 = 4;

type Runs = RangeSet<{ 2 * MOST_RUNS }>;

/// By domain.
static OWNED: Mutex<[Runs; DOMAINS]> = Mutex::new([Runs::EMPTY; _]);

static HAS_KEYS: AtomicBool = AtomicBool::new(false);
static HAS_THREADS: AtomicBool = AtomicBool::new(false);

pub enum Claim {
    Added,
    /// The domain has the pages, and may have lost others.
    Replaced,
    /// Processes share some of the pages, so no domain gets to write those.
    Shared,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Need {
    #[default]
    Read,
    Write,
}

/// A thread's latest claims, the latest first.
#[derive(Default)]
pub struct Streams([(Range<u64>, Need); 8]);

impl Streams {
    /// Adds what is likely to be needed next: more of a stream that leads here, or all of a claim that is made again.
    fn extend(&mut self, pages: &Range<u64>, need: Need) -> Range<u64> {
        let leads_here = |(last, its_need): &(Range<u64>, Need)| {
            *its_need == need
                && !last.is_empty()
                && pages.start <= last.end
                && last.start <= pages.end
        };
        let position = self.0.iter().position(leads_here);
        let extended = position.map_or(pages.clone(), |position| {
            let last = &self.0[position].0;
            let stride = (STRIDE_GROWTH * (last.end - last.start)).min(LONGEST_STRIDE);
            match pages {
                _ if pages.end > last.end => pages.start..pages.end.max(last.end + stride),
                _ if pages.start < last.start => {
                    pages.start.min(last.start.saturating_sub(stride))..pages.end
                }
                _ => pages.start..last.end,
            }
        });
        self.0[..=position.unwrap_or(7)].rotate_right(1);
        extended
    }
}

/// The pages around `page` that have its owner, or like it have none.
fn run_around(owned: &[Runs], page: u64) -> Range<u64> {
    let around = |runs: &Runs| runs.run_or_gap_at(page);
    owned.iter().map(around).fold(ARENA, |run, it| run.start.max(it.start)..run.end.min(it.end))
}

/// Lets a domain read or write the masks of these pages.
pub fn claim(domain: usize, pages: Range<u64>, need: Need, streams: &mut Streams) -> Result<Claim> {
    let is_shared = need == Need::Write && shadow::first_shared(&pages).is_some();
    if is_shared || !has_threads() {
        return Ok(if is_shared { Claim::Shared } else { Claim::Added });
    }
    let is_full = OWNED.lock().iter().any(|runs| runs.count() >= MOST_RUNS);
    let outcome = if is_full { Claim::Replaced } else { Claim::Added };
    if is_full {
        freeze(&ARENA)?;
    }
    let (wanted, mut owned) = (streams.extend(&pages, need), OWNED.lock());
    // What is not needed yet is taken only from the owner of what is.
    let (first, last) = (run_around(&*owned, pages.start), run_around(&*owned, pages.end - PAGE));
    let claimed = wanted.start.max(first.start)..wanted.end.min(last.end);
    streams.0[0] = (claimed.clone(), need);
    if need == Need::Write {
        forget_in(&mut *owned, &claimed);
        shadow::for_each_writable(&claimed, false, |part| {
            // Where it has not been written yet, the parts of a mapping that is split could never merge again.
            // SAFETY: the mask is writable, keeps its value, and no other thread is running.
            unsafe {
                asm!("or byte ptr [{}], 0", in(reg) part.start + SHADOW_BASE, options(nostack))
            };
            if owned[domain].count() > MOST_RUNS + MOST_RUNS / 2 {
                return Err(Errno(ENOMEM));
            }
            owned[domain].insert(part);
            shadow::set_key(part, keys::of_domain(domain))
        })?;
        return Ok(outcome);
    }
    for (_, runs) in owned.iter_mut().enumerate().filter(|(owner, _)| *owner != domain) {
        runs.within(&claimed).try_for_each(|part| shadow::set_key(&part, keys::frozen()))?;
        runs.remove(&claimed);
    }
    Ok(outcome)
}

fn forget_in(owned: &mut [Runs], range: &Range<u64>) {
    owned.iter_mut().for_each(|runs| runs.remove(range));
}

/// For masks that have been given another key, or none.
pub(super) fn forget(range: &Range<u64>) {
    let mut owned = OWNED.lock();
    let is_overflowing =
        |runs: &Runs| runs.count() > MOST_RUNS && runs.within(range).next().is_some();
    // Only a stopper changes pages that have an owner.
    if owned.iter().any(is_overflowing) {
        drop(owned);
        return super::mapping::mirrored(freeze(&ARENA));
    }
    forget_in(&mut *owned, range);
}

fn give_private_key(range: &Range<u64>, key: u32) -> Result<()> {
    forget_in(&mut *OWNED.lock(), range);
    shadow::for_each_writable(range, false, |part| shadow::set_key(part, key))
}

/// Gives the writable masks of `range` the key that they need while they have no owner, if any.
pub(super) fn freeze(range: &Range<u64>) -> Result<()> {
    if keys_private_masks() {
        give_private_key(range, keys::frozen())?;
    }
    freeze_shared(range)
}

pub(super) fn freeze_shared(range: &Range<u64>) -> Result<()> {
    match HAS_KEYS.load(Relaxed) {
        true => {
            shadow::for_each_writable(range, true, |part| shadow::set_key(part, keys::frozen()))
        }
        false => Ok(()),
    }
}

pub fn has_threads() -> bool {
    HAS_THREADS.load(Relaxed)
}

pub(super) fn keys_private_masks() -> bool {
    HAS_KEYS.load(Relaxed) && has_threads()
}

/// Must come before a thread of this process runs in parallel with any other. Returns whether it may.
pub fn give_keys() -> bool {
    static GIVING: Mutex<()> = Mutex::new(());
    static ARE_GIVEN: AtomicBool = AtomicBool::new(false);
    if !ARE_GIVEN.load(Acquire) {
        let _giving = GIVING.lock();
        if !HAS_KEYS.load(Relaxed) && keys::allocate() {
            HAS_KEYS.store(true, Relaxed);
            ARE_GIVEN.store(freeze(&ARENA).is_ok(), Release);
        }
    }
    ARE_GIVEN.load(Acquire)
}

/// Must come before a second thread starts.
pub fn expect_threads() -> Result<()> {
    if HAS_THREADS.swap(true, Relaxed) {
        return Ok(());
    }
    freeze(&ARENA).inspect_err(|_| HAS_THREADS.store(false, Relaxed))
}

/// In a forked child, which has one thread.
pub fn after_fork() {
    if keys_private_masks() {
        super::mapping::mirrored(give_private_key(&ARENA, 0));
    }
    HAS_THREADS.store(false, Relaxed);
}

/// Undoes the splits that owners have made.
pub fn merge_mappings() {
    let _ = freeze(&ARENA);
}
