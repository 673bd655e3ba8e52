//! Records the machine's state at chosen addresses, by single-stepping.

use std::sync::atomic::{AtomicPtr, Ordering};

use cfx_abi::layout::SHADOW_BASE;
use cfx_abi::tags::Tags;
use cfx_abi::thread::ThreadBlock;
use cfx_emit::reserved::RESERVED;
use cfx_x86::registers::RegisterSet;

use super::machine::{Ending, Machine, Registers, WINDOW, WINDOW_SIZE, handle};
use super::state::fetch_from_home;

const TRAP_FLAG: u64 = 0x100;
const MOST_MOMENTS: usize = 8192;

/// The state before the instruction at `address`, as the program sees it. The x87 registers are left out.
pub struct Moment {
    pub address: u64,
    pub registers: Registers,
    /// Only translated code has any, and masks.
    pub tags: Tags,
    pub values: [u8; WINDOW_SIZE],
    pub masks: [u8; WINDOW_SIZE],
}

/// Where a run is recorded.
#[derive(Clone, Copy)]
pub struct Watch<'a> {
    /// Sorted.
    pub addresses: &'a [u64],
    /// Sends control to these in turn, whichever of the `addresses` it comes to.
    pub path: &'a [u64],
    pub rival: Option<Rival<'a>>,
}

/// What another thread does to the window at one of the moments, which is then the last.
#[derive(Clone, Copy)]
pub struct Rival<'a> {
    pub moment: usize,
    /// Which bytes keep the values that they have then.
    pub kept: &'a [bool],
    pub values: &'a [u8],
    pub masks: &'a [u8],
}

impl Rival<'_> {
    fn run(self) {
        // SAFETY: the window and its shadow are mapped, and the code that uses them is stopped.
        let [data, shadow] = [WINDOW, SHADOW_BASE + WINDOW]
            .map(|at| unsafe { &mut *(at as *mut [u8; WINDOW_SIZE]) });
        for at in 0..WINDOW_SIZE {
            let value = if self.kept[at] { data[at] ^ shadow[at] } else { self.values[at] };
            (data[at], shadow[at]) = (value ^ self.masks[at], self.masks[at]);
        }
    }
}

struct Recording<'a> {
    watch: Watch<'a>,
    start: &'a Registers,
    moments: Vec<Moment>,
}

static RECORDING: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());

impl Machine {
    /// As [`Self::run`], with the state each time that control reaches a watched address. Translated code is
    /// known by its FS base.
    pub fn trace(
        &mut self,
        entry: u64,
        registers: &Registers,
        watch: Watch<'_>,
    ) -> (Ending, Registers, Vec<Moment>) {
        let moments = Vec::with_capacity(MOST_MOMENTS);
        let mut recording = Recording { watch, start: registers, moments };
        RECORDING.store((&raw mut recording).cast(), Ordering::SeqCst);
        handle(libc::SIGTRAP, on_step);
        let stepped = Registers { flags: registers.flags | TRAP_FLAG, ..registers.clone() };
        let (ending, registers) = self.run(entry, &stepped);
        (ending, registers, recording.moments)
    }
}

/// Runs with a foreign FS base, so it must not allocate. A run that goes on for too long is made to fault.
extern "C" fn on_step(_: i32, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
    // SAFETY: the kernel passes a valid context. Traps come only while `trace` waits for the run to end.
    let (context, Recording { watch, start, moments }) = unsafe {
        (
            &mut (*context).uc_mcontext,
            &mut *RECORDING.load(Ordering::SeqCst).cast::<Recording<'_>>(),
        )
    };
    let mut registers = (*start).clone();
    let next = &mut context.gregs[libc::REG_RIP as usize];
    if watch.addresses.binary_search(&(*next as u64)).is_err() {
        return;
    } else if moments.len() == MOST_MOMENTS {
        return *next = 0;
    }
    let address = watch.path.get(moments.len()).copied().unwrap_or(*next as u64);
    *next = address as i64;
    read_registers(context, &mut registers);
    if let Some(rival) = watch.rival.filter(|rival| rival.moment == moments.len()) {
        rival.run();
        context.gregs[libc::REG_EFL as usize] &= !TRAP_FLAG.cast_signed();
    }

    // SAFETY: the window, its shadow and the thread's block are mapped.
    let ([mut values, shadow], block) = unsafe {
        let read = |at: u64| *(at as *const [u8; WINDOW_SIZE]);
        ([WINDOW, SHADOW_BASE + WINDOW].map(read), &*(Machine::THREAD as *const ThreadBlock))
    };
    let (mut tags, mut masks) = (Tags::default(), [0; WINDOW_SIZE]);
    if start.fs_base == Machine::THREAD {
        let resident =
            RESERVED.vectors().zip(0..).filter(|(_, bit)| block.resident >> bit & 1 != 0);
        let resident =
            resident.fold(RegisterSet::NONE, |set, (it, _)| set | RegisterSet::vector(it));
        fetch_from_home(block, &mut registers, resident);
        values.iter_mut().zip(&shadow).for_each(|(value, mask)| *value ^= mask);
        (tags, masks) = (block.tags, shadow);
    }
    moments.push(Moment { address, registers, tags, values, masks });
}

fn read_registers(context: &libc::mcontext_t, registers: &mut Registers) {
    use libc::{REG_R8, REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RSI, REG_RSP};
    /// In an `xsave` area: the bits of the parts that are not all zero, and for each half of the vector
    /// registers its bit and its place.
    const IN_USE: usize = 512;
    const HALVES: [(u32, usize); 2] = [(1, 160), (2, 576)];

    let first = [REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI];
    for (value, place) in registers.general.iter_mut().zip(first.into_iter().chain(REG_R8..)) {
        *value = context.gregs[place as usize] as u64;
    }
    registers.flags = context.gregs[libc::REG_EFL as usize] as u64;
    // SAFETY: on a processor with AVX, the kernel's frame holds an aligned `xsave` area with those parts.
    let word = |offset: usize| unsafe { *context.fpregs.cast::<u64>().byte_add(offset) };
    for (number, lanes) in registers.vectors[..16].iter_mut().enumerate() {
        let words: [u64; 4] = std::array::from_fn(|lane| {
            let (bit, start) = HALVES[lane / 2];
            if word(IN_USE) >> bit & 1 == 0 {
                0
            } else {
                word(start + 16 * number + 8 * (lane % 2))
            }
        });
        lanes[..4].copy_from_slice(&words);
    }
}
