//! Whose the masks of each writable page are, while threads run in [parallel](crate::turns).
//!
//! They are one domain's alone, or *frozen*: all may read them and none may write them. Every store that is
//! not the original one writes a mask first, so a frozen page sees only loads and plain stores of public data.
//! All that changes an owner runs while the other threads are stopped.

use core::arch::asm;
use core::ops::Range;

use cfx_abi::layout::{ARENA, PAGE, SHADOW_BASE};
use linux_raw_sys::errno::ENOMEM;

use super::ranges::RangeSet;
use super::shadow;
use crate::linux::{Errno, Result};
use crate::mutex::Mutex;
use crate::turns::keys::{self, MOST_DOMAINS};

/// Each run of pages may split a mapping in three, and the kernel allows a process 65,530 mappings.
const MOST_RUNS: usize = 512;

/// The most that is claimed ahead of a thread that works its way through memory.
const LONGEST_STRIDE: u64 = 16 << 20;
const STRIDE_GROWTH: u64 = 4;

type Runs = RangeSet<{ 2 * MOST_RUNS }>;

/// By domain.
static OWNED: Mutex<[Runs; MOST_DOMAINS]> = Mutex::new([Runs::EMPTY; _]);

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

/// Lets a domain read or write the masks of these pages. Returns false if it may have lost others for that.
pub fn claim(domain: usize, pages: Range<u64>, need: Need, streams: &mut Streams) -> Result<bool> {
    let is_full = OWNED.lock().iter().any(|runs| runs.count() >= MOST_RUNS);
    if is_full {
        freeze_all()?;
    }
    let (wanted, mut owned) = (streams.extend(&pages, need), OWNED.lock());
    // What is not needed yet is taken only from the owner of what is.
    let (first, last) = (run_around(&*owned, pages.start), run_around(&*owned, pages.end - PAGE));
    let claimed = wanted.start.max(first.start)..wanted.end.min(last.end);
    streams.0[0] = (claimed.clone(), need);
    if need == Need::Write {
        forget_in(&mut *owned, &claimed);
        shadow::for_each_writable(&claimed, |part| {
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
        return Ok(!is_full);
    }
    for (_, runs) in owned.iter_mut().enumerate().filter(|(owner, _)| *owner != domain) {
        runs.within(&claimed).try_for_each(|part| shadow::set_key(&part, keys::frozen()))?;
        runs.remove(&claimed);
    }
    Ok(!is_full)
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
        return super::mapping::mirrored(freeze_all());
    }
    forget_in(&mut *owned, range);
}

fn give_key(range: &Range<u64>, key: u32) -> Result<()> {
    forget_in(&mut *OWNED.lock(), range);
    shadow::for_each_writable(range, |part| shadow::set_key(part, key))
}

pub(super) fn freeze(range: &Range<u64>) -> Result<()> {
    give_key(range, keys::frozen())
}

pub fn freeze_all() -> Result<()> {
    freeze(&ARENA)
}

/// Takes all keys off.
pub fn release_all() {
    super::mapping::mirrored(give_key(&ARENA, 0));
}
