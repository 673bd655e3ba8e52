//! Applies the rules of a segment that has just run.

use cfx_abi::layout::{SHADOW, is_boundary};
use cfx_journal::records::StoreClass;
use cfx_taint::{Machine, Memory, Registers, Store, ones};

use crate::code::segment::{Ending, Operation, Segment};
use crate::code::trampoline::Frame;
use crate::memory::judge::Judge;
use crate::memory::races::{self, Racer};
use crate::memory::split::Neighbours;
use crate::memory::{pointers, shadow};
use crate::platform;
use crate::process::{Process, process};
use crate::thread::{MEMOS, Thread, ThreadView};

/// DynamoRIO holds back a signal that arrives while the client runs until the thread next leaves the
/// code cache, which a loop never does by itself. So it is made to, about once a millisecond.
const SEGMENTS_BETWEEN_DISPATCHES: u32 = 1 << 15;

#[inline]
pub fn finish_segment(thread: &mut Thread, frame: &mut Frame) {
    let Some(segment) = Segment::numbered(thread.view.slots.segment.take()) else { return };
    run(thread, segment, &segment.operations, Some(frame));
    thread.segments_since_dispatch = thread.segments_since_dispatch.saturating_add(1);
    match segment.ending {
        Ending::Cpuid => {
            let answer = process().features.cpuid(frame.rax as u32, frame.rcx as u32);
            [frame.rax, frame.rbx, frame.rcx, frame.rdx] = answer.map(u64::from);
        }
        Ending::Jump if thread.segments_since_dispatch >= SEGMENTS_BETWEEN_DISPATCHES => {
            thread.segments_since_dispatch = 0;
            frame.return_to_dispatcher();
        }
        _ => {}
    }
}

/// Brings the thread's taint up to a fault at `address`, and returns the operation that faulted.
pub fn stop_at_fault(thread: &mut Thread, address: u64) -> Option<&'static Operation> {
    let Some(segment) = Segment::numbered(thread.view.slots.segment.take()) else {
        let last = thread.last_segment?.operations.last().filter(|it| it.address == address)?;
        thread.judge.cancel();
        return Some(last);
    };
    let done = segment.operations.partition_point(|operation| operation.address < address);
    run(thread, segment, &segment.operations[..done], None);
    segment.operations.get(done)
}

#[inline]
fn run(thread: &mut Thread, segment: &'static Segment, done: &[Operation], frame: Option<&Frame>) {
    thread.last_segment = Some(segment);
    if let Some(executions) = segment.executions {
        // Threads may lose a count between them, which is cheaper than a locked addition.
        executions.set(executions.get() + 1);
    }
    let process = process();
    if !process.may_hold_secrets() && !segment.has_source {
        return;
    }
    thread.judge.conclude();
    thread.racer.conclude_atomic();
    let (Some(operation), Some(last)) = (done.first(), done.last()) else { return };
    let (view, judge, seen) = (thread.view, &mut thread.judge, Seen::default());
    let racer = races::are_possible().then_some(&mut thread.racer);
    let mut execution = Execution { process, view, frame, segment, operation, judge, racer, seen };
    let mut rest = done;
    while let [operation, others @ ..] = rest {
        // A fault may have cut the run short.
        if let Some(run) = operation.run
            && let Some((operations, others)) = rest.split_at_checked(run.len)
        {
            let key = core::ptr::from_ref(operation).addr();
            thread.memos[key % MEMOS].replay_or(key, run, &mut thread.registers, |registers| {
                execution.apply_all(operations, registers);
            });
            rest = others;
        } else {
            execution.apply(operation, &mut thread.registers);
            rest = others;
        }
    }
    // The frame holds the registers from before the last instruction.
    thread.registers.publish_copies_of_size(|number| {
        frame?.general(number).filter(|_| last.rule.changed_registers >> number & 1 == 0)
    });
}

/// What one execution of an instruction did with secrets.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(align(8))]
struct Seen {
    secret_load: bool,
    secret_store: bool,
    secret_overwrite: bool,
    split32: bool,
    split64: bool,
}

struct Execution<'a> {
    process: &'static Process,
    view: ThreadView,
    /// Absent after a fault, when no urgent rule is due.
    frame: Option<&'a Frame>,
    segment: &'static Segment,
    operation: &'a Operation,
    judge: &'a mut Judge,
    /// Absent where no race is looked for.
    racer: Option<&'a mut Racer>,
    seen: Seen,
}

impl<'a> Execution<'a> {
    #[inline(always)]
    fn apply(&mut self, operation: &'a Operation, registers: &mut Registers) {
        if operation.concerns.is_none_or(|cells| registers.any_steers(cells)) {
            self.operation = operation;
            operation.rule.apply(registers, self);
            if self.seen != Seen::default() {
                self.record();
            }
        }
    }

    #[inline(never)]
    fn apply_all(&mut self, operations: &'a [Operation], registers: &mut Registers) {
        operations.iter().for_each(|operation| self.apply(operation, registers));
    }

    fn record(&mut self) {
        let (site, seen) = (self.segment.site(self.operation), core::mem::take(&mut self.seen));
        // It may have come through shared memory.
        if seen.secret_load && !self.process.record.held_secrets.is_set() {
            self.process.meet_secret();
        }
        for (count, happened) in [
            (&site.secret_loads, seen.secret_load),
            (&site.secret_stores, seen.secret_store),
            (&site.secret_overwrites, seen.secret_overwrite),
            (&site.splits32, seen.split32),
            (&site.splits64, seen.split64),
        ] {
            if happened {
                count.set(count.get() + 1);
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
            self.judge.expect(self.segment.site(self.operation), class, &store, splits);
        }
    }
}

impl Memory for Execution<'_> {
    #[inline]
    fn load(&mut self, address: u64, len: u32, secret_address: bool) -> u64 {
        self.watch_for_race(address, len);
        let taint = if secret_address {
            pointers::look_up(address, len)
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
        }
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

    fn is_writable(&self, address: u64) -> bool {
        pointers::is_writable(address)
    }

    fn draw_randomness(&mut self) -> bool {
        if self.process.secret_randomness {
            self.process.meet_secret();
        }
        self.process.secret_randomness
    }

    fn classify(&mut self, address: u64, len: u64, secret: bool) {
        shadow::fill(address, len, secret);
    }
}
