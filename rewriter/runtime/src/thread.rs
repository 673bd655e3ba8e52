//! A thread's area: its pages for translated code, the runtime's state, two stacks and a bounce buffer.

use core::arch::asm;
use core::mem::offset_of;
use core::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use cfx_abi::layout::{BOUNCE, SIGNAL_STACK, THREAD_AREA_SIZE, THREAD_AREAS};
use cfx_abi::linear;
use cfx_abi::tags::{TAG_BITS, Tags};
use cfx_abi::thread::{Generators, NO_TABLE, SLOW_BUDGETS, Spill, ThreadPages};
use linux_raw_sys::errno::EAGAIN;
use linux_raw_sys::general::{
    MADV_DONTNEED, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_READ, PROT_WRITE,
};

use crate::drift::FIRST_BUDGET;
use crate::linux::{self, Errno, Result};
use crate::manifest::ModuleIndex;
use crate::memory::owners::Need;
use crate::memory::{bulk, has_shared_files, is_mapped, shadow};
use crate::message::stop_unless_explained;
use crate::signals::ThreadSignals;
use crate::syscalls::{ExitWords, Mapped};
use crate::turns::Turn;

// Offsets in an area. The bounce buffer is mapped as it is needed.
pub const STACK_END: u64 = BOUNCE.start;
pub const FIRST_MAPPING_END: u64 = 1 << 20;

const _: () = assert!(size_of::<Thread>() as u64 <= SIGNAL_STACK.start);

const AREA_COUNT: usize = ((THREAD_AREAS.end - THREAD_AREAS.start) / THREAD_AREA_SIZE) as usize;
const UNMAPPED: u8 = 0;
const IN_USE: u8 = 1;
pub const REUSABLE: u8 = 2;
static AREA_STATES: [AtomicU8; AREA_COUNT] = [const { AtomicU8::new(UNMAPPED) }; AREA_COUNT];

/// Where the search for a free area starts: random, so that the areas' addresses are.
pub static FIRST_AREA: AtomicUsize = AtomicUsize::new(0);

#[repr(C)]
pub struct Thread {
    pub pages: ThreadPages,
    /// This area's own address.
    pub address: u64,
    pub stack_top: u64,
    /// Where the program goes on: after its call to the runtime, or before it to make the call again.
    pub continuation: u64,
    /// Where the gate goes once it has restored the program's registers.
    pub exit_jump: u64,
    /// While the runtime touches the program's memory, the stack pointer to go back to on a fault.
    pub recovery: u64,
    /// Set by such a fault if the thread only lacks the right to that page.
    pub denied: Option<(u64, Need)>,
    pub bounce: Mapped,
    /// What the block's `slow_budgets` last started from.
    pub budgets_given: [i32; SLOW_BUDGETS],
    pub turn: Turn,
    /// Whether another thread of this process started it.
    pub has_creator: bool,
    /// Whether the thread shares memory with the process, but not descriptors.
    pub has_private_descriptors: bool,
    /// Whether the thread's creator, who waits for it, gives the area back.
    pub is_vfork_child: bool,
    /// The module that the loader is about to map.
    pub last_opened: ModuleIndex,
    pub signals: ThreadSignals,
    pub exit_words: ExitWords,
    /// Where a new thread is to write its ID, or zero.
    pub own_id_word: u64,
}

impl Thread {
    /// A thread's area, with a fresh generator and otherwise as a new thread has it.
    pub fn allocate() -> Result<&'static mut Self> {
        let first = FIRST_AREA.load(Ordering::Relaxed);
        let claim = |index: usize| {
            let taken = |state| (state != IN_USE).then_some(IN_USE);
            Some((
                index,
                AREA_STATES[index]
                    .fetch_update(Ordering::Acquire, Ordering::Relaxed, taken)
                    .ok()?,
            ))
        };
        let mut indices = (0..AREA_COUNT).map(|step| (first % AREA_COUNT + step) % AREA_COUNT);
        let (index, state) = indices.find_map(claim).ok_or(Errno(EAGAIN))?;
        let address = THREAD_AREAS.start + index as u64 * THREAD_AREA_SIZE;
        if state == UNMAPPED {
            let (range, flags) =
                (address..address + FIRST_MAPPING_END, MAP_PRIVATE | MAP_FIXED_NOREPLACE);
            shadow::map_zeros(&range, PROT_READ | PROT_WRITE, flags)
                .inspect_err(|_| AREA_STATES[index].store(UNMAPPED, Ordering::Release))?;
        }
        // SAFETY: the area is mapped, aligned and claimed. It holds zeros, which are a valid `Thread`, or
        // what an ended thread left.
        let thread = unsafe { &mut *(address as *mut Self) };
        thread.address = address;
        thread.stack_top = address + STACK_END;
        thread.is_vfork_child = false;
        thread.has_private_descriptors = false;
        (thread.turn, thread.denied) = (Turn::default(), None);
        thread.budgets_given = [FIRST_BUDGET; SLOW_BUDGETS];
        thread.pages.block.slow_budgets = thread.budgets_given;
        thread.pages.block.tag_bits = [TAG_BITS; _];
        thread.pages.block.unmasked_tables.fill(NO_TABLE.into());
        thread.clear_registers();
        // After `fork`, an area may be that of a thread which was in the middle of a run or a scan.
        let run = &mut thread.pages.block.linear;
        (run.awaited, run.signal_waits, thread.pages.staging.on_fault) = (0, 0, 0);
        run.rests.iter_mut().for_each(|rest| rest.branch = 0);
        thread.signals = ThreadSignals::default();
        thread.exit_words = ExitWords::default();
        thread.reseed();
        Ok(thread)
    }

    /// Must come before translated code runs again, since another thread may have mapped something.
    pub fn catch_up(&mut self) {
        self.pages.block.has_shared_files = has_shared_files().into();
    }

    /// Makes the reserved registers zero, and all registers public.
    pub fn clear_registers(&mut self) {
        let block = &mut self.pages.block;
        block.homes.fill(Spill::default());
        (block.tags, block.resident) = (Tags::default(), 0);
    }

    /// Gives a new thread the registers of the current one, which is in the gate.
    pub fn inherit_registers(&mut self, parent: &Self) {
        let (from, to) = (&parent.pages.block, &mut self.pages.block);
        to.tags = from.tags;
        from.homes.iter().zip(&mut to.homes).for_each(|(from, to)| bulk::copy_spill(from, to));
        bulk::copy_saved(&from.saved, &mut to.saved);
    }

    /// A signal that waits is delivered as the runtime leaves.
    pub fn prepare_for_runs(&mut self) {
        let state = &mut self.pages.block.linear;
        state.signal_waits = 0;
        let space = self.address + linear::SPACE.start..self.address + linear::SPACE.end;
        if core::mem::replace(&mut state.has_space, 1) == 0
            && let Err(error) =
                shadow::map_zeros(&space, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED)
        {
            stop_unless_explained(format_args!("no room to take both ways at a branch: {error}"));
        }
    }

    /// Drops the copies and signal frames that a call which never returned has left in an area.
    pub fn forget_copies(area: u64) {
        // SAFETY: no thread runs in the area any more. Parts that are not mapped are passed over.
        let _ = unsafe {
            syscall!(
                __NR_madvise,
                area + SIGNAL_STACK.start,
                THREAD_AREA_SIZE - SIGNAL_STACK.start,
                MADV_DONTNEED
            )
        };
    }

    /// After `fork`, gives back the areas of the threads that stayed behind.
    pub fn release_others(&self) {
        let areas = THREAD_AREAS.step_by(THREAD_AREA_SIZE as usize);
        for (area, state) in areas.zip(&AREA_STATES) {
            // An area that a thread was still mapping stays claimed.
            if state.load(Ordering::Relaxed) == IN_USE && area != self.address && is_mapped(area) {
                Self::forget_copies(area);
                state.store(REUSABLE, Ordering::Relaxed);
            }
        }
    }

    /// Storing [`REUSABLE`] here gives the area back.
    pub fn area_state(&self) -> &'static AtomicU8 {
        &AREA_STATES[((self.address - THREAD_AREAS.start) / THREAD_AREA_SIZE) as usize]
    }

    /// # Safety
    /// The FS base must be set. Where a signal interrupts the runtime, its handler may touch only what the
    /// interrupted code treats as volatile.
    pub unsafe fn current() -> &'static mut Self {
        let address: *mut Self;
        // SAFETY: the FS base is this thread's area, which holds its own address.
        unsafe {
            asm!("mov {}, fs:[{}]", out(reg) address, const offset_of!(Self, address), options(nostack, readonly));
            &mut *address
        }
    }

    pub fn reseed(&mut self) {
        let generators = &mut self.pages.block.generators;
        // SAFETY: `Generators` holds only integers.
        linux::fill_random(unsafe {
            core::slice::from_raw_parts_mut((&raw mut *generators).cast(), size_of::<Generators>())
        });
        let Generators { wide, weyl, shared, wide_step, weyl_step, shared_step, .. } = generators;
        wide.iter_mut().chain(shared).chain([weyl]).for_each(|state| *state |= TAG_BITS);
        for step in wide_step.iter_mut().chain([weyl_step, shared_step]) {
            *step = *step & !TAG_BITS | 1;
        }
    }

    /// The value must be public.
    pub fn set_register(&mut self, register: Register, value: u64) {
        let saved = &mut self.pages.block.saved;
        saved.general[register as usize] = value ^ saved.mask[register as usize % 2];
    }
}

/// The program's general registers that the runtime reads or writes, by the processor's numbers.
#[derive(Clone, Copy)]
pub enum Register {
    Rax = 0,
    Rcx = 1,
    Rdx = 2,
    Rbx = 3,
    Rsp = 4,
    Rsi = 6,
    Rdi = 7,
    R8 = 8,
    R9 = 9,
    R10 = 10,
    R11 = 11,
}
