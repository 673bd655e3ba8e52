//! What compiled code may assume about pages. Every system call empties it.

use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::sync::atomic::AtomicU64;

use cfx_abi::layout::{ARENA, PAGE, SHADOW, SHADOW_BASE};

use crate::kernel::variables;
use crate::memory::pages::Page;
use crate::memory::{freshness, pointers, shadow};
use crate::platform;
use crate::process::process;

pub const ENTRIES: usize = 1 << 12;

/// The taint of a page that has no node, and the masks of one that has none.
static ZEROS: [u8; PAGE as usize] = [0; _];

/// The marks of a page whose masks have no node. They are only ever cleared, and a little beyond the end.
static NO_MARKS: [Page; 2] = [const { Page([const { AtomicU64::new(0) }; _]) }; _];

/// A page is named by its last address, so that zeros name none.
#[repr(C, align(64))]
pub struct Entry {
    /// A page that is private and readable. The next five fields describe it.
    pub page: Cell<u64>,
    /// Plus an address divided by eight: where its taint is.
    pub taint: Cell<u64>,
    /// Plus an address: where its mask is. Only in a hardened program.
    pub masks: Cell<u64>,
    /// Like `taint`, for the marks of its masks, or its own if it holds masks: see [`freshness`].
    pub marks: Cell<u64>,
    /// Whether the page has a node, and stores to it are ordinary ones.
    pub takes_secrets: Cell<u64>,
    /// Whether it [`freshness::is_bookkeeping`].
    pub holds_masks: Cell<u64>,
    /// A page all of whose addresses are [`pointers::is_writable`], or one less than a page none of whose are.
    pub pointee: Cell<u64>,
}

pub struct PageCache {
    entries: &'static [Entry],
    used: RefCell<Vec<&'static Entry>>,
    /// The [`shadow::additions`] that the entries account for.
    additions: u64,
}

// SAFETY: only this cache reaches its entries.
unsafe impl Send for PageCache {}

impl PageCache {
    /// Its memory is never freed: it passes from turn to turn.
    pub fn new() -> Self {
        // SAFETY: entries are plain integers.
        let entries = unsafe { platform::map_zeros(ENTRIES) };
        Self { entries, used: RefCell::default(), additions: 0 }
    }

    pub fn address(&self) -> u64 {
        self.entries.as_ptr() as u64
    }

    pub fn clear(&mut self) {
        for entry in self.used.get_mut().drain(..) {
            entry.page.set(0);
            entry.pointee.set(0);
        }
    }

    /// Forgets that pages have no node, once one of them may have.
    #[inline]
    pub fn catch_up(&mut self) {
        if core::mem::replace(&mut self.additions, shadow::additions()) != self.additions {
            self.clear();
        }
    }

    fn entry(&self, address: u64) -> &'static Entry {
        &self.entries[(address / PAGE) as usize % ENTRIES]
    }

    fn fill(&self, entry: &'static Entry, field: &Cell<u64>, value: u64) {
        if entry.page.get() | entry.pointee.get() == 0 {
            self.used.borrow_mut().push(entry);
        }
        field.set(value);
    }

    #[inline(never)]
    pub fn learn(&self, address: u64) {
        let (entry, start) = (self.entry(address), address & !(PAGE - 1));
        let is_readable = |address| platform::read_bytes(address, &mut [0]);
        if entry.page.get() == start | (PAGE - 1) {
            return;
        }
        let (node, is_hardened) = (shadow::node(start), process().is_hardened);
        if node.is_some_and(shadow::is_shared)
            || !is_readable(start)
            || variables::awaits_load(start)
        {
            return;
        }
        let has_masks = is_hardened && ARENA.contains(&start) && is_readable(start + SHADOW_BASE);
        let holds_masks = is_hardened && freshness::is_bookkeeping(start);
        let marks = match is_hardened {
            true if ARENA.contains(&start) => shadow::node(start + SHADOW_BASE),
            true if SHADOW.contains(&start) => node,
            _ => None,
        };
        let zeros = ZEROS.as_ptr() as u64;
        let address_of = |node: &Page| core::ptr::from_ref(node) as u64;
        let taint = node.filter(|_| !holds_masks).map_or(zeros, address_of);
        entry.taint.set(taint.wrapping_sub(start / 8));
        entry.marks.set(marks.map_or(NO_MARKS.as_ptr() as u64, address_of).wrapping_sub(start / 8));
        entry.masks.set(if has_masks { SHADOW_BASE } else { zeros.wrapping_sub(start) });
        let is_for_kernel = is_hardened && freshness::is_for_kernel(start);
        entry.takes_secrets.set((node.is_some() && !is_for_kernel).into());
        entry.holds_masks.set(holds_masks.into());
        self.fill(entry, &entry.page, start | (PAGE - 1));
    }

    /// [`pointers::is_writable`], which it remembers.
    pub fn is_writable(&self, address: u64) -> bool {
        let is_writable = pointers::is_writable(address);
        let (entry, last) = (self.entry(address), address | (PAGE - 1));
        let answer = last - u64::from(!is_writable);
        // Only the first address of a page can differ from the others, as the end of a mapping.
        if pointers::may_be_writable(address)
            && entry.pointee.get() != answer
            && [address & !(PAGE - 1), last].map(pointers::is_writable) == [is_writable; 2]
        {
            self.fill(entry, &entry.pointee, answer);
        }
        is_writable
    }
}
