//! One bit for each byte of the address space: is it secret?
//!
//! The bits hang in a radix tree whose nodes stay mapped, so threads use it without a lock. A page that
//! never held a secret has no node, unless it is shared: then its node is among the commons.

use alloc::boxed::Box;
use core::ops::Range;
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use cfx_abi::layout::PAGE;
use cfx_taint::ones;

use super::pages::{self, Page};
use crate::process::process;

pub const ADDRESS_LIMIT: u64 = 1 << 47;
const FAN_OUT: usize = 1 << 12;

struct Table<T>([AtomicPtr<T>; FAN_OUT]);

static ROOT: Table<Table<Table<Page>>> =
    Table([const { AtomicPtr::new(ptr::null_mut()) }; FAN_OUT]);

static ADDITIONS: AtomicU64 = AtomicU64::new(0);

impl<T> Table<T> {
    #[inline]
    fn entry(&self, index: u64) -> &AtomicPtr<T> {
        &self.0[index as usize % FAN_OUT]
    }

    #[inline]
    fn get(&self, index: u64) -> Option<&'static T> {
        // SAFETY: an entry is null or points at a node that is never freed.
        unsafe { self.entry(index).load(Acquire).as_ref() }
    }

    /// `discard` gets a new node that lost the race to be inserted.
    fn get_or_add(&self, index: u64, new: fn() -> *mut T, discard: impl Fn(*mut T)) -> &'static T {
        loop {
            if let Some(node) = self.get(index) {
                return node;
            }
            let node = new();
            if self.entry(index).compare_exchange(ptr::null_mut(), node, AcqRel, Acquire).is_err() {
                discard(node);
            }
        }
    }
}

impl<T> Table<Table<T>> {
    fn subtable(&self, index: u64) -> &'static Table<T> {
        // SAFETY: a table of zeros is empty, and one that lost the race was never shared.
        unsafe {
            let new = || Box::into_raw(Box::new_zeroed().assume_init());
            self.get_or_add(index, new, |table| drop(Box::from_raw(table)))
        }
    }
}

/// The table with the page of `address`; or else the log of the size of the aligned range around it
/// that has none.
#[inline]
fn table(address: u64) -> Result<&'static Table<Page>, u32> {
    ROOT.get(address >> 36).ok_or(36u32)?.get(address >> 24).ok_or(24)
}

/// The same for the bits of the aligned 64 bytes around `address`.
#[inline]
fn word(address: u64) -> Result<&'static AtomicU64, u32> {
    Ok(&table(address)?.get(address >> 12).ok_or(12u32)?.0[address as usize / 64 % 64])
}

#[cold]
fn add_word(address: u64) -> &'static AtomicU64 {
    ADDITIONS.fetch_add(1, Relaxed);
    let new = || ptr::from_ref(pages::take()).cast_mut();
    // SAFETY: the page is the one from `new`.
    let discard = |page: *mut Page| pages::release(unsafe { &*page });
    let table = ROOT.subtable(address >> 36).subtable(address >> 24);
    &table.get_or_add(address >> 12, new, discard).0[address as usize / 64 % 64]
}

/// Rises when a page gets a node for its first secret.
#[inline]
pub fn additions() -> u64 {
    ADDITIONS.load(Relaxed)
}

#[inline]
pub fn node(address: u64) -> Option<&'static Page> {
    table(address).ok()?.get(address >> 12)
}

pub fn is_shared(page: &Page) -> bool {
    process().commons.shared_memory.number_of(page).is_some()
}

/// For shared memory, an address that is the same in every process and at every mapping.
#[inline]
pub fn shared_address(address: u64) -> Option<u64> {
    Some(process().commons.shared_memory.number_of(node(address)?)? * PAGE + address % PAGE)
}

/// Gives a page that has no node this one.
pub fn attach(address: u64, page: &'static Page) {
    let table = ROOT.subtable(address >> 36).subtable(address >> 24);
    table.entry(address >> 12).store(ptr::from_ref(page).cast_mut(), Release);
}

/// Takes the nodes of the pages that a range touches out of the tree. `address` is page-aligned.
pub fn detach(address: u64, len: u64, mut visit: impl FnMut(u64, &'static Page)) {
    let Range { start: mut address, end } = clamp(address, len);
    while address < end {
        let table = table(address);
        if let Ok(table) = table
            && let Some(page) = table.get(address >> 12)
            && !table.entry(address >> 12).swap(ptr::null_mut(), AcqRel).is_null()
        {
            visit(address, page);
        }
        address = (address | ones(table.err().unwrap_or(12))) + 1;
    }
}

pub fn discard(detached: &'static Page) {
    if !is_shared(detached) {
        pages::release(detached);
    }
}

/// The pages are gone, or new.
pub fn release(address: u64, len: u64) {
    detach(address, len, |_, page| discard(page));
}

/// The private pages have lost their contents.
pub fn release_private(address: u64, len: u64) {
    detach(address, len, |at, page| if is_shared(page) { attach(at, page) } else { discard(page) });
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

pub fn has_secret(address: u64, len: u64) -> bool {
    let mut found = false;
    for_each_secret(address, len, |_, _| found = true);
    found
}

/// Calls `visit` with each aligned 64 bytes that have secrets in the range, and with those secrets.
fn for_each_secret(address: u64, len: u64, mut visit: impl FnMut(u64, u64)) {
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
