//! The process as one instruction's rule sees it, and the record of what the instruction did.

use cfx_abi::layout::{ARENA, SHADOW, SIGNAL_STACK, offset_in_area};
use cfx_journal::records::StoreClass;
use cfx_taint::{Machine, Memory, Registers, Sighting, Store};

use crate::code::segment::{Operation, Segment};
use crate::code::spills::UNUSED_MASK;
use crate::code::trampoline::Frame;
use crate::compiled::cache::PageCache;
use crate::counts::count;
use crate::findings::contexts::Context;
use crate::findings::sightings::Sightings;
use crate::kernel::variables;
use crate::memory::judge::Judge;
use crate::memory::queue::Writer;
use crate::memory::split::Neighbours;
use crate::memory::{freshness, pointers, shadow};
use crate::platform;
use crate::process::{Process, process};
use crate::thread::{Thread, ThreadView};

/// What one execution of an instruction did with secrets.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(align(8))]
pub struct Seen {
    secret_load: bool,
    secret_store: bool,
    secret_overwrite: bool,
    split32: bool,
    split64: bool,
}

pub struct Execution<'a> {
    pub process: &'static Process,
    pub view: ThreadView,
    /// Absent after a fault, when no urgent rule is due.
    pub frame: Option<&'a Frame>,
    pub segment: &'static Segment,
    pub operation: &'a Operation,
    pub judge: &'a mut Judge,
    /// Present where compiled code has given up, perhaps for want of an entry.
    pub page_cache: Option<&'a PageCache>,
    pub seen: Seen,
    /// The program's, before the segment's last instruction.
    pub flags: u64,
    pub context: Context,
    pub sightings: &'a mut Sightings,
    /// The address of an instruction whose secret address compiled code has reported.
    pub reported_access: Option<u64>,
    /// Whether the thread will start again at the last instruction, which is then reported.
    pub restarts: bool,
}

impl<'a> Execution<'a> {
    /// One that accesses no taint in memory, and the thread's registers.
    #[inline]
    pub fn for_errand(
        thread: &'a mut Thread,
        segment: &'static Segment,
        operation: &'a Operation,
    ) -> (Self, &'a mut Registers) {
        let execution = Self {
            process: process(),
            view: thread.view,
            frame: None,
            segment,
            operation,
            judge: &mut thread.judge,
            page_cache: None,
            seen: Seen::default(),
            flags: 0,
            context: thread.calls.context(),
            sightings: &mut thread.sightings,
            reported_access: None,
            restarts: false,
        };
        (execution, &mut thread.registers)
    }

    #[inline(always)]
    pub fn apply(&mut self, operation: &'a Operation, registers: &mut Registers) {
        if operation.concerns.is_none_or(|cells| registers.any_steers(cells)) {
            self.operation = operation;
            operation.rule.apply(registers, self);
            if self.seen != Seen::default() {
                self.record();
            }
        }
    }

    #[inline(never)]
    pub fn apply_all(&mut self, operations: &'a [Operation], registers: &mut Registers) {
        operations.iter().for_each(|operation| self.apply(operation, registers));
    }

    /// The store of the present operation, whose other effects compiled code has had.
    pub fn finish_store(&mut self, store: Store) {
        self.store(store);
        if self.seen != Seen::default() {
            self.record();
        }
    }

    #[inline]
    fn learn_page(&self, address: u64) {
        self.page_cache.inspect(|cache| cache.learn(address));
    }

    fn record(&mut self) {
        let (site, seen) = (self.segment.site(self.operation), core::mem::take(&mut self.seen));
        // It may have come through shared memory.
        if seen.secret_load && !self.process.record.held_secrets.is_set() {
            self.process.meet_secret();
        }
        for (events, happened) in [
            (&site.secret_loads, seen.secret_load),
            (&site.secret_stores, seen.secret_store),
            (&site.secret_overwrites, seen.secret_overwrite),
            (&site.splits32, seen.split32),
            (&site.splits64, seen.split64),
        ] {
            if happened {
                count(events);
            }
        }
    }

    /// Before the taint of memory changes.
    #[inline(never)]
    fn announce(&mut self, store: &Store) {
        let (segment, operation, context) = (self.segment, self.operation, self.context);
        let is_below_frame = store.address < self.judge.signal_frame
            && offset_in_area(store.address).is_some_and(|it| SIGNAL_STACK.contains(&it));
        let class = if self.process.is_hardened
            && freshness::is_for_kernel(store.address)
            && !is_below_frame
        {
            StoreClass::KernelCopy
        } else if operation.rule.is_atomic {
            StoreClass::Atomic
        } else {
            StoreClass::Ordinary
        };
        let writer = || Writer { site: segment.site(operation), class, context };
        let unused_mask = operation.is_spill.then(|| self.view.fs_base.get() + UNUSED_MASK as u64);
        self.judge.expect(writer, store, operation.rule.stores_at_once(), unused_mask);
    }

    fn store_bookkeeping(&mut self, store: &Store) {
        if store.taint != 0 {
            self.announce(store);
        }
        if SHADOW.contains(&store.address) {
            freshness::mark(store.address, store.len);
        }
    }
}

impl Memory for Execution<'_> {
    #[inline]
    fn load(&mut self, address: u64, len: u32, secret_address: bool) -> u64 {
        variables::notice_load(address);
        self.learn_page(address);
        let taint = if self.process.is_hardened && freshness::is_bookkeeping(address) {
            0
        } else if secret_address {
            pointers::look_up(address, len, |value| self.is_writable(value))
        } else {
            shadow::read(address, len)
        };
        self.seen.secret_load |= taint != 0;
        taint
    }

    #[inline]
    fn store(&mut self, store: Store) {
        let Store { address, len, taint } = store;
        self.learn_page(address);
        self.judge.mind_onlookers(&store);
        if self.process.is_hardened && freshness::is_bookkeeping(address) {
            return self.store_bookkeeping(&store);
        }
        let (neighbours, overwritten) = (Neighbours::of(address, len), shadow::read(address, len));
        if taint | overwritten != 0 || !neighbours.are_public() {
            self.announce(&store);
            shadow::write(address, len, taint);
            self.seen.secret_store |= taint != 0;
            self.seen.secret_overwrite |= overwritten != 0;
            self.seen.split32 |= neighbours.are_within(4);
            self.seen.split64 |= neighbours.are_within(8);
        }
        if self.process.is_hardened && ARENA.contains(&address) {
            freshness::unmark(address, len);
        }
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        platform::read_bytes(address, bytes)
    }
}

impl Machine for Execution<'_> {
    fn instruction_address(&self) -> u64 {
        self.operation.address
    }

    #[inline]
    fn general(&self, number: usize) -> u64 {
        self.view.slots.captures[self.operation.slot_of(number)].get()
    }

    fn fs_base(&self) -> u64 {
        self.view.fs_base.get()
    }

    fn gs_base(&self) -> u64 {
        self.view.gs_base.get()
    }

    fn vector(&self, number: usize) -> [u8; 32] {
        self.frame.map_or([0; 32], |frame| frame.vector(number))
    }

    fn direction_flag(&self) -> bool {
        self.frame.is_some_and(Frame::direction_flag)
    }

    fn flags(&self) -> u64 {
        self.flags
    }

    fn sight(&mut self, sighting: Sighting) {
        let address = self.operation.address;
        let is_duplicate = match sighting {
            Sighting::Access(_) => self.reported_access == Some(address),
            Sighting::SlowOperands { .. } => false,
            _ => self.restarts,
        };
        if !is_duplicate {
            self.sightings.add(self.segment.place(address), address, self.context, sighting);
        }
    }

    fn is_writable(&self, address: u64) -> bool {
        match self.page_cache {
            Some(cache) => cache.is_writable(address),
            None => pointers::is_writable(address),
        }
    }

    fn draw_randomness(&mut self) -> bool {
        if self.process.secret_randomness {
            self.process.meet_secret();
            self.process.count_drawn(8);
        }
        self.process.secret_randomness
    }

    fn classify(&mut self, address: u64, len: u64, secret: bool) {
        shadow::fill(address, len, secret);
        if secret {
            self.process.count_entered(len.min(shadow::ADDRESS_LIMIT));
        }
    }
}
