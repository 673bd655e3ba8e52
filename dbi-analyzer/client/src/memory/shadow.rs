//! One bit for each byte of the address space: is it secret?
//!
//! The bits hang in a radix tree that only grows, so threads use it without a lock. A page that never
//! held a secret has no node.

use alloc::boxed::Box;
use core::ops::Range;
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use cfx_taint::ones;

use crate::process::process;

const ADDRESS_LIMIT: u64 = 1 << 47;
const FAN_OUT: usize = 1 << 12;

/// The bits of 4 KiB.
struct Page([AtomicU64; 64]);
struct Table<T>([AtomicPtr<T>; FAN_OUT]);

static ROOT: Table<Table<Table<Page>>> =
    Table([const { AtomicPtr::new(ptr::null_mut()) }; FAN_OUT]);

impl<T> Table<T> {
    #[inline]
    fn get(&self, index: u64) -> Option<&'static T> {
        // SAFETY: an entry is null or points at a node that is never freed.
        unsafe { self.0[index as usize % FAN_OUT].load(Acquire).as_ref() }
    }

    fn get_or_add(&self, index: u64) -> &'static T {
        loop {
            if let Some(node) = self.get(index) {
                return node;
            }
            // SAFETY: both kinds of node are empty when all zero, and a node that lost the race to be
            // inserted was never shared.
            unsafe {
                let node = Box::into_raw(Box::<T>::new_zeroed().assume_init());
                let entry = &self.0[index as usize % FAN_OUT];
                if entry.compare_exchange(ptr::null_mut(), node, AcqRel, Acquire).is_err() {
                    drop(Box::from_raw(node));
                }
            }
        }
    }
}

/// The bits of the aligned 64 bytes around `address`; or else the log of the size of the aligned range
/// around it that has none.
#[inline]
fn word(address: u64) -> Result<&'static AtomicU64, u32> {
    let table = ROOT.get(address >> 36).ok_or(36u32)?;
    let page = table.get(address >> 24).ok_or(24u32)?.get(address >> 12).ok_or(12u32)?;
    Ok(&page.0[address as usize / 64 % 64])
}

#[cold]
fn add_word(address: u64) -> &'static AtomicU64 {
    let page = ROOT.get_or_add(address >> 36).get_or_add(address >> 24).get_or_add(address >> 12);
    &page.0[address as usize / 64 % 64]
}

/// The taint of up to 64 bytes.
#[inline]
pub fn read(address: u64, len: u32) -> u64 {
    let bits = |address| word(address).map_or(0, |word| word.load(Relaxed));
    let offset = address as u32 % 64;
    let mut taint = bits(address) >> offset;
    if offset + len > 64 {
        taint |= bits(address.wrapping_add(64)) << (64 - offset);
    }
    taint & ones(len)
}

/// Sets the taint of up to 64 bytes. `taint` has no bits beyond `len`.
#[inline]
pub fn write(address: u64, len: u32, taint: u64) {
    let offset = address as u32 % 64;
    update(address, ones(len) << offset, taint << offset);
    if offset + len > 64 {
        update(address.wrapping_add(64), ones(len) >> (64 - offset), taint >> (64 - offset));
    }
}

#[inline]
fn update(address: u64, bytes: u64, taint: u64) {
    let word = match word(address) {
        Ok(word) => word,
        Err(_) if taint == 0 => return,
        Err(_) => add_word(address),
    };
    // Another thread may be changing the word's other bytes.
    let old = word.load(Relaxed);
    if taint & !old != 0 {
        word.fetch_or(taint, Relaxed);
    }
    if old & bytes & !taint != 0 {
        word.fetch_and(!bytes | taint, Relaxed);
    }
}

/// Makes any number of bytes secret or public. Clearing takes time only where there are secrets.
pub fn fill(address: u64, len: u64, secret: bool) {
    if !secret {
        return for_each_secret(address, len, |line, bytes| update(line, bytes, 0));
    }
    let range = clamp(address, len);
    if !range.is_empty() {
        process().meet_secret();
        for line in (range.start & !63..range.end).step_by(64) {
            update(line, covered(line, &range), covered(line, &range));
        }
    }
}

/// Calls `visit` with each aligned 64 bytes that have secrets in the range, and with those secrets.
pub fn for_each_secret(address: u64, len: u64, mut visit: impl FnMut(u64, u64)) {
    let range = clamp(address, len);
    let mut line = range.start & !63;
    while line < range.end {
        let step = word(line).map(|word| word.load(Relaxed) & covered(line, &range));
        if let Ok(secrets @ 1..) = step {
            visit(line, secrets);
        }
        line = (line | ones(step.err().unwrap_or(6))) + 1;
    }
}

fn clamp(address: u64, len: u64) -> Range<u64> {
    address.min(ADDRESS_LIMIT)..address.saturating_add(len).min(ADDRESS_LIMIT)
}

/// The bytes of a line that lie in `range`.
fn covered(line: u64, range: &Range<u64>) -> u64 {
    let below = |bound: u64| ones(bound.saturating_sub(line).min(64) as u32);
    below(range.end) & !below(range.start)
}
