//! Records the machine's state at chosen addresses, by single-stepping.

use std::sync::atomic::{AtomicPtr, Ordering};

use cfx_abi::layout::SHADOW_BASE;

use super::machine::{Ending, Machine, Registers, WINDOW, WINDOW_SIZE, handle};

const TRAP_FLAG: u64 = 0x100;
const MOST_MOMENTS: usize = 4096;

/// The state before the instruction at `address`.
pub struct Moment {
    pub address: u64,
    pub general: [u64; 16],
    pub data: [u8; WINDOW_SIZE],
    pub masks: [u8; WINDOW_SIZE],
}

struct Recording<'a> {
    watched: &'a [u64],
    moments: Vec<Moment>,
}

static RECORDING: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());

impl Machine {
    /// As [`Self::run`], and the state each time that control reaches one of the sorted addresses.
    pub fn trace(
        &mut self,
        entry: u64,
        registers: &Registers,
        watched: &[u64],
    ) -> (Ending, Registers, Vec<Moment>) {
        let mut recording = Recording { watched, moments: Vec::with_capacity(MOST_MOMENTS) };
        RECORDING.store((&raw mut recording).cast(), Ordering::SeqCst);
        handle(libc::SIGTRAP, on_step);
        let (ending, last) =
            self.run(entry, &Registers { flags: registers.flags | TRAP_FLAG, ..registers.clone() });
        assert!(recording.moments.len() < MOST_MOMENTS);
        (ending, last, recording.moments)
    }
}

/// Runs with a foreign FS base, so it must not allocate.
extern "C" fn on_step(_: i32, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
    use libc::{
        REG_R8, REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI, REG_RSP,
    };
    // SAFETY: the kernel passes a valid context. Traps come only while `trace` waits for the run to end.
    let (saved, recording) = unsafe {
        (
            &(*context).uc_mcontext.gregs,
            &mut *RECORDING.load(Ordering::SeqCst).cast::<Recording<'_>>(),
        )
    };
    let address = saved[REG_RIP as usize] as u64;
    if recording.watched.binary_search(&address).is_ok() && recording.moments.len() < MOST_MOMENTS {
        let first = [REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI];
        let place = |number: usize| {
            first.get(number).map_or_else(|| REG_R8 as usize + number - 8, |it| *it as usize)
        };
        // SAFETY: the window and its shadow are mapped.
        let [data, masks] = [WINDOW, SHADOW_BASE + WINDOW].map(|at| unsafe { *(at as *const _) });
        let general = std::array::from_fn(|number| saved[place(number)] as u64);
        recording.moments.push(Moment { address, general, data, masks });
    }
}
