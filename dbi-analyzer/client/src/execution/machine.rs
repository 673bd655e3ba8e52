//! The process as one instruction's rule sees it, and the record of what the instruction did.

use cfx_abi::layout::{SHADOW, SHADOW_BASE, is_boundary};
use cfx_journal::records::StoreClass;
use cfx_taint::{Machine, Memory, Registers, Sighting, Store, ones};

use crate::code::segment::{Operation, Segment};
use crate::code::trampoline::Frame;
use crate::compiled::cache::PageCache;
use crate::findings::contexts::Context;
use crate::findings::sightings::Sightings;
use crate::memory::judge::Judge;
use crate::memory::queue::Writer;
use crate::memory::races::Racer;
use crate::memory::split::Neighbours;
use crate::memory::{pointers, shadow};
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
    /// Absent where no race is looked for.
    pub racer: Option<&'a mut Racer>,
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
            racer: None,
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
                super::count(events);
            }
        }
    }

    /// Wider accesses are no atomic ones in C, and cannot be meant to race.
    #[inline]
    fn watch_for_race(&mut self, address: u64, len: u32) {
        if let Some(racer) = &mut self.racer
            && len <= 8
            && !self.operation.rule.is_atomic
            && let Some(store) = racer.touch(address, len)
        {
            store.raced.set(1);
            self.segment.site(self.operation).raced.set(1);
        }
    }

    /// An instruction that has once stored a secret will mask all that it stores.
    #[inline]
    fn announce_to_racers(&mut self, store: &Store) {
        let Some(racer) = &mut self.racer else { return };
        let (granule, seen) = (self.process.granule, self.seen);
        let splits = granule == 4 && seen.split32 || granule == 8 && seen.split64;
        if self.operation.rule.is_atomic {
            racer.atomic = Some(store.address);
        } else if store.len <= 8
            && (seen.secret_store
                || splits
                || self.operation.known_site().is_some_and(|site| site.secret_stores.is_set()))
        {
            racer.mask(store.address, store.len, self.segment.site(self.operation));
        }
    }

    #[inline(never)]
    fn store_near_secrets(&mut self, mut store: Store, neighbours: Neighbours) {
        let granule = self.process.granule;
        let end = store.address.wrapping_add(store.len.into());
        // The hardened form of this store reloads the rest of its granules through the secret address.
        let widens = !self.process.is_hardened && (store.address | end) & (granule - 1) != 0;
        if store.secret_address && widens {
            store.taint = ones(store.len);
            let start = store.address & !(granule - 1);
            shadow::fill(start, end.wrapping_sub(start).next_multiple_of(granule), true);
        } else {
            shadow::write(store.address, store.len, store.taint);
        }
        self.seen.secret_store |= store.taint != 0;
        self.seen.split32 |= neighbours.splits(4).any();
        self.seen.split64 |= neighbours.splits(8).any();

        let mut splits = neighbours.splits(granule);
        if self.process.is_hardened && splits.any() {
            splits = self.judge.remasking.narrowed(&store, splits, granule);
        }
        if store.taint != 0 || splits.any() {
            let class = if self.process.is_hardened && is_boundary(store.address) {
                StoreClass::RuntimeCopy
            } else if self.operation.rule.is_atomic {
                StoreClass::Atomic
            } else {
                StoreClass::Ordinary
            };
            let (site, is_whole) =
                (self.segment.site(self.operation), self.operation.rule.stores_at_once());
            self.judge.expect(
                Writer { site, class, context: self.context },
                &store,
                splits,
                is_whole,
            );
        }
    }
}

impl Memory for Execution<'_> {
    #[inline]
    fn load(&mut self, address: u64, len: u32, secret_address: bool) -> u64 {
        self.watch_for_race(address, len);
        self.learn_page(address);
        let taint = if secret_address {
            pointers::look_up(address, len, |value| self.is_writable(value))
        } else {
            shadow::read(address, len)
        };
        self.seen.secret_load |= taint != 0;
        taint
    }

    #[inline]
    fn store(&mut self, store: Store) {
        self.watch_for_race(store.address, store.len);
        let Process { is_hardened, granule, .. } = *self.process;
        let is_aligned = (store.address | u64::from(store.len)) & (granule - 1) == 0;
        if is_hardened && !is_aligned && SHADOW.contains(&store.address) {
            self.judge.remasking.note(&store, granule);
            self.learn_page(store.address - SHADOW_BASE);
        }
        self.learn_page(store.address);
        self.judge.mind_onlookers(&store);
        let neighbours = Neighbours::of(store.address, store.len);
        let overwrites = shadow::read(store.address, store.len) != 0;
        self.seen.secret_overwrite |= overwrites;
        if store.taint != 0 || store.secret_address || !neighbours.are_public() {
            self.store_near_secrets(store, neighbours);
        } else if overwrites {
            shadow::write(store.address, store.len, 0);
        }
        self.announce_to_racers(&store);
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
            self.process.count_entered(8);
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
