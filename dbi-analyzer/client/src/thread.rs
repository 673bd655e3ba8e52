//! Each thread's state, and the slots through which code in the cache talks to the client.

use alloc::boxed::Box;
use core::cell::Cell;
use core::ffi::c_void;
use core::mem::{MaybeUninit, offset_of};
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use cfx_taint::{Memo, Registers};
use dynamorio_sys as dr;
use iced_x86::{MemoryOperand, Register};
use spin::Once;

use crate::code::ir;
use crate::code::segment::Segment;
use crate::compiled::handover::{Handover, REFUSE_ALL, STATE_OFFSET};
use crate::findings::calls::Calls;
use crate::findings::sightings::Sightings;
use crate::kernel::{self, SystemCall};
use crate::memory::judge::Judge;
use crate::process::{give_up, process};
use crate::turns::Turn;

pub const CAPTURE_SLOTS: usize = 16;

pub const MEMOS: usize = 251;

const STACK_SIZE: usize = 64 << 10;

/// Lies in DynamoRIO's thread-local segment.
#[repr(C)]
pub struct Slots {
    /// The number of the segment that has begun and whose rules are yet to be applied, or 0.
    pub segment: Cell<u64>,
    /// The program's stack pointer while the client runs.
    pub program_stack: Cell<u64>,
    /// Points at [`Stack::thread`].
    pub client_stack: Cell<u64>,
    /// The value of `cfx_taint::compile::STATE`.
    pub state: Cell<u64>,
    pub spare: [Cell<u64>; 2],
    /// Register values from earlier in the segment.
    pub captures: [Cell<u64>; CAPTURE_SLOTS],
}

/// Offsets in DynamoRIO's thread-local segment.
struct Offsets {
    slots: u32,
    fs_base: u32,
    gs_base: u32,
}

static OFFSETS: Once<Offsets> = Once::new();

/// What the program has set as its GS base, for all its threads.
static GS_BASE: AtomicU64 = AtomicU64::new(0);

static HAS_STARTED: AtomicBool = AtomicBool::new(false);

#[repr(C, align(16))]
struct Stack {
    frames: [u8; STACK_SIZE],
    thread: *mut Thread,
}

#[repr(C)]
pub struct Thread {
    /// Lent to compiled code between the interpreter's runs: see [`Self::take_back`].
    pub registers: Registers,
    pub handover: Handover,
    /// Compiled code runs only with it.
    pub turn: Option<Turn>,
    pub memos: Box<[Memo]>,
    pub judge: Judge,
    pub calls: Calls,
    pub sightings: Sightings,
    pub view: ThreadView,
    pub system_call: SystemCall,
    /// The segment whose rules were applied last.
    pub last_segment: Option<&'static Segment>,
    /// Whether a hardened program's runtime has asked for a step: see [`cfx_abi::marker::GS_BASE_EMULATED`].
    pub is_stepped: bool,
    _stack: Box<MaybeUninit<Stack>>,
}

/// The thread's part of DynamoRIO's segment.
#[derive(Clone, Copy)]
pub struct ThreadView {
    pub slots: &'static Slots,
    pub fs_base: &'static Cell<u64>,
    /// DynamoRIO adds this to the program's `gs:` operands, while the real GS base stays its own.
    pub gs_base: &'static Cell<u64>,
}

pub fn reserve_slots() {
    let (mut segment, mut slots) = (0, 0);
    let count = size_of::<Slots>() as u32 / 8;
    // SAFETY: DynamoRIO writes the two results.
    if unsafe { dr::dr_raw_tls_calloc(&mut segment, &mut slots, count, 0) } == 0 {
        give_up("DynamoRIO has too few thread-local slots");
    }
    let [fs_base, gs_base] = [dr::DR_SEG_FS, dr::DR_SEG_GS].map(ir::segment_base_offset);
    OFFSETS.call_once(|| Offsets { slots, fs_base, gs_base });
}

fn offsets() -> &'static Offsets {
    OFFSETS.get().unwrap_or_else(|| give_up("a thread started before the client"))
}

/// The field of [`Slots`] at `offset`.
pub fn slot(offset: usize) -> ir::ThreadLocal {
    ir::ThreadLocal(offsets().slots + offset as u32)
}

/// The same for compiled code.
pub fn slot_operand(offset: usize) -> MemoryOperand {
    in_segment(slot(offset).0)
}

/// Where compiled code finds the program's FS or GS base.
pub fn segment_base_operand(segment: Register) -> MemoryOperand {
    in_segment(if segment == Register::FS { offsets().fs_base } else { offsets().gs_base })
}

fn in_segment(offset: u32) -> MemoryOperand {
    MemoryOperand { segment_prefix: Register::GS, ..MemoryOperand::with_displ(offset.into(), 8) }
}

pub fn gs_base() -> u64 {
    GS_BASE.load(Relaxed)
}

pub extern "C" fn on_start(context: *mut c_void) {
    let Offsets { slots, fs_base, gs_base: gs } = *offsets();
    // SAFETY: the event runs in the new thread, whose segment holds these fields for as long as its
    // `Thread` lives.
    let view = unsafe {
        let base = dr::dr_get_dr_segment_base(dr::DR_SEG_GS as dr::reg_id_t);
        let field = |offset: u32| base.byte_add(offset as usize);
        ThreadView {
            slots: &*field(slots).cast(),
            fs_base: &*field(fs_base).cast(),
            gs_base: &*field(gs).cast(),
        }
    };
    view.gs_base.set(gs_base());
    let is_first = !HAS_STARTED.swap(true, Relaxed);
    if !is_first && process().is_reference {
        crate::counts::expect_company();
    }
    let mut stack = Box::<Stack>::new_uninit();
    let top = stack.as_mut_ptr().wrapping_byte_add(offset_of!(Stack, thread)).cast::<*mut Thread>();
    let thread = Box::into_raw(Box::new(Thread {
        registers: if is_first { Registers::default() } else { kernel::inherited_registers() },
        handover: Handover { refused: REFUSE_ALL, ..Handover::default() },
        turn: None,
        memos: alloc::vec![Memo::default(); MEMOS].into(),
        judge: Judge::default(),
        calls: Calls::new(),
        sightings: Sightings::default(),
        view,
        system_call: SystemCall::none(),
        last_segment: None,
        is_stepped: false,
        _stack: stack,
    }));
    view.slots.segment.set(0);
    view.slots.client_stack.set(top as u64);
    view.slots.state.set(thread as u64 + STATE_OFFSET as u64);
    // SAFETY: the thread is new, `top` lies in its stack, and `context` is the event's.
    unsafe {
        if !process().is_reference {
            (*thread).judge.queue.open();
        }
        top.write(thread);
        dr::dr_set_tls_field(context, thread.cast());
    }
}

pub extern "C" fn on_exit(context: *mut c_void) {
    // SAFETY: `on_start` boxed the thread, which runs no more of the program.
    unsafe { Box::from_raw(dr::dr_get_tls_field(context).cast::<Thread>()) }.give_turn_up();
}

impl Thread {
    /// Until the interpreter has run again, the thread's taint is then the caller's to use.
    ///
    /// # Safety
    /// `context` must be that of the current event, which must call this only once.
    pub unsafe fn of<'a>(context: *mut c_void) -> &'a mut Self {
        // SAFETY: `on_start` set the field, and a thread's events do not nest.
        let thread: &mut Self = unsafe { &mut *dr::dr_get_tls_field(context).cast() };
        thread.take_back();
        thread.handover.refused = REFUSE_ALL;
        thread
    }

    /// Catches up with what compiled code has done.
    #[inline]
    pub fn take_back(&mut self) {
        if let number @ 1.. = core::mem::take(&mut self.handover.last_segment) {
            self.registers.take_back(self.handover.origins);
            self.last_segment = Segment::numbered(number);
        }
    }

    /// Lets compiled code go on from here, unless something is due that only the interpreter does.
    #[inline]
    pub fn lend(&mut self) {
        let Some(turn) = &mut self.turn else { return };
        turn.page_cache.catch_up();
        let is_due = self.judge.is_waiting();
        // Without secrets, refused code only counts that it ran.
        let refuses_all = is_due || !process().may_hold_secrets();
        let loan = self.registers.lend();
        self.handover.origins = loan.origins;
        self.handover.refused = if refuses_all { REFUSE_ALL } else { loan.refused.into() };
    }

    #[inline]
    pub fn take_turn(&mut self) {
        if self.turn.is_none() && !process().is_reference {
            self.handover.page_cache = self.turn.insert(Turn::take()).page_cache.address();
        }
    }

    /// No store may be waiting to be judged.
    pub fn give_turn_up(&mut self) {
        self.handover.refused = REFUSE_ALL;
        if let Some(turn) = self.turn.take() {
            turn.give_up();
        }
    }

    /// Before and after the kernel acts, which can change any mapping or end the process.
    pub fn settle(&mut self) {
        self.judge.queue.flush();
        self.turn.iter_mut().for_each(|turn| turn.page_cache.clear());
    }

    pub fn set_gs_base(&self, base: u64) {
        GS_BASE.store(base, Relaxed);
        self.view.gs_base.set(base);
    }
}
