//! Runs a piece of code on the real processor, from a given state.

use std::arch::naked_asm;
use std::mem::offset_of;
use std::sync::{Mutex, MutexGuard, Once};

use cfx_abi::layout::{GS_BASE, MASK_DISPLACEMENT, PAGE, SHADOW_BASE, WRITABLE_PAGES};
use cfx_abi::module::{Origin, branch_table_entry};
use cfx_abi::thread::{ThreadPages, VectorWords};

/// Where the original instruction and its translation are placed, and where each branches to.
pub const ORIGINAL: u64 = 0x1000_0000;
pub const ORIGINAL_TARGET: u64 = ORIGINAL + 0x40;
pub const TRANSLATED_TARGET: u64 = ORIGINAL + 0x80;
pub const TRANSLATED: u64 = ORIGINAL + 0x100;
/// Where a whole program is linked to. Its original code takes at most [`ORIGINALS_SIZE`] from `ORIGINAL`.
pub const MODULE: u64 = ORIGINAL + (1 << 20);
const ORIGINALS_SIZE: u64 = 2 << 20;
const CODE_SIZE: u64 = 16 << 20;

/// The memory that instructions may touch. Nothing else is mapped nearby.
pub const WINDOW: u64 = 0x2000_0000;
pub const WINDOW_SIZE: usize = PAGE as usize;

/// Jumps to the staged branch target, so that a run which is stepped stops there.
const RETURN: u64 = ORIGINAL + 0xc0;

const CONTROL: u64 = 0x3000_0000;

#[repr(C, align(64))]
#[derive(Clone)]
pub struct Registers {
    /// In the format of `fxsave`, whose vector registers are not used.
    pub x87: [u8; 512],
    /// Without AVX-512, all beyond the sixteen `ymm` registers is zero.
    pub vectors: [VectorWords; 32],
    pub opmasks: [u64; 8],
    pub has_avx512: bool,
    pub general: [u64; 16],
    pub flags: u64,
    pub fs_base: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Ending {
    FellThrough,
    AtOriginalTarget,
    AtTranslatedTarget,
    Faulted,
}

#[repr(C)]
struct Control {
    thread: ThreadPages,
    registers: Registers,
    entry: u64,
    exit: u64,
    host_stack: u64,
    host_fs_base: u64,
    /// Where the module's origins are.
    origins: u64,
    ending: Ending,
}

const REGISTERS: u64 = CONTROL + offset_of!(Control, registers) as u64;
const ENDING: u64 = CONTROL + offset_of!(Control, ending) as u64;
const ON_FAULT: u64 = CONTROL + offset_of!(Control, thread.staging.on_fault) as u64;
const BRANCH_TARGET: u64 = CONTROL + offset_of!(Control, thread.staging.branch_target) as u64;
const EXIT: u64 = CONTROL + offset_of!(Control, exit) as u64;

/// The right to use the fixed mappings, which one test holds at a time.
pub struct Machine {
    _exclusive: MutexGuard<'static, ()>,
}

impl Machine {
    pub const THREAD: u64 = CONTROL;
    /// Stands in for the runtime: sets the flag of site zero, and goes on.
    pub const DEVIATION_SERVICE: u64 = ORIGINAL + 0xe0;
    /// A jump here faults, and goes on at the baseline of the site that is staged.
    pub const DRIFT_SERVICE: u64 = ORIGINAL - PAGE;

    pub fn acquire() -> Self {
        static LOCK: Mutex<()> = Mutex::new(());
        static MAPPED: Once = Once::new();
        let mut machine =
            Self { _exclusive: LOCK.lock().unwrap_or_else(|poisoned| poisoned.into_inner()) };
        MAPPED.call_once(|| {
            map(ORIGINAL, CODE_SIZE);
            map(WINDOW, WINDOW_SIZE as u64);
            map(SHADOW_BASE + WINDOW - PAGE, WINDOW_SIZE as u64 + 2 * PAGE);
            map(SHADOW_BASE + ORIGINAL, ORIGINALS_SIZE);
            map(WRITABLE_PAGES.start, WRITABLE_PAGES.end - WRITABLE_PAGES.start);
            map(CONTROL, size_of::<Control>() as u64);
            map(branch_table_entry(ORIGINAL), 4 * ORIGINALS_SIZE);
        });
        let distance = (TRANSLATED_TARGET - ORIGINAL_TARGET) as u32;
        machine
            .bytes(branch_table_entry(ORIGINAL_TARGET), 4)
            .copy_from_slice(&distance.to_le_bytes());
        machine.place(ORIGINAL_TARGET, &Self::ending(Ending::AtOriginalTarget));
        machine.place(TRANSLATED_TARGET, &Self::ending(Ending::AtTranslatedTarget));
        let set_flag = [
            &[0x65, 0xc6, 0x04, 0x25][..],
            &(TRANSLATED.wrapping_add_signed(MASK_DISPLACEMENT) as u32).to_le_bytes(),
            &[1],
        ];
        let resume = (CONTROL + offset_of!(Control, thread.staging.resume) as u64) as u32;
        let go_on = [&set_flag.concat()[..], &[0xff, 0x24, 0x25], &resume.to_le_bytes()];
        machine.place(Self::DEVIATION_SERVICE, &go_on.concat());
        machine.place(
            RETURN,
            &[&[0xff, 0x24, 0x25][..], &(BRANCH_TARGET as u32).to_le_bytes()].concat(),
        );
        machine.declare_writable(false);
        catch_faults();
        machine
    }

    /// Whether the translation has reported drift since the last call.
    pub fn take_drift_flag(&mut self) -> bool {
        std::mem::take(&mut self.bytes(SHADOW_BASE + TRANSLATED, 1)[0]) != 0
    }

    /// Code that records how the run ended, and ends it.
    pub fn ending(ending: Ending) -> Vec<u8> {
        let (record, leave) = ([0xc6, 0x04, 0x25], [0xff, 0x24, 0x25]);
        [
            &record[..],
            &(ENDING as u32).to_le_bytes(),
            &[ending as u8],
            &leave,
            &(EXIT as u32).to_le_bytes(),
        ]
        .concat()
    }

    pub fn bytes(&mut self, address: u64, length: usize) -> &mut [u8] {
        // SAFETY: callers name parts of the fixed mappings, and `self` gives sole use of them.
        unsafe { std::slice::from_raw_parts_mut(address as *mut u8, length) }
    }

    pub fn place(&mut self, address: u64, code: &[u8]) {
        assert!(address + code.len() as u64 <= ORIGINAL + CODE_SIZE);
        self.bytes(address, code.len()).copy_from_slice(code);
    }

    /// For [`Self::DRIFT_SERVICE`].
    pub fn place_origins(&mut self, address: u64, origins: &[u8]) {
        self.place(address, origins);
        self.control().origins = address;
    }

    /// Whether translated code knows that the window can be written.
    pub fn declare_writable(&mut self, is_known: bool) {
        self.bytes(WRITABLE_PAGES.start + WINDOW / PAGE, 1)[0] = is_known.into();
    }

    pub fn data(&mut self) -> &mut [u8] {
        self.bytes(WINDOW, WINDOW_SIZE)
    }

    pub fn masks(&mut self) -> &mut [u8] {
        self.bytes(SHADOW_BASE + WINDOW, WINDOW_SIZE)
    }

    pub fn thread_block_bytes(&mut self) -> &mut [u8] {
        self.bytes(CONTROL, offset_of!(ThreadPages, block.tag_bits))
    }

    pub fn thread(&mut self) -> &mut ThreadPages {
        &mut self.control().thread
    }

    fn control(&mut self) -> &mut Control {
        // SAFETY: the mapping is aligned and as large as `Control`, and only valid endings are written.
        unsafe { &mut *(CONTROL as *mut Control) }
    }

    pub fn run(&mut self, entry: u64, registers: &Registers) -> (Ending, Registers) {
        let control = self.control();
        control.registers = registers.clone();
        (control.entry, control.exit) = (entry, leave as *const () as u64);
        // SAFETY: the code reaches only the fixed mappings, or faults; either way `leave` puts back
        // all that the ABI asks for.
        unsafe { enter() };
        let control = self.control();
        (control.ending, control.registers.clone())
    }
}

fn map(address: u64, length: u64) {
    let protection = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: this cannot replace an existing mapping.
    let mapped =
        unsafe { libc::mmap(address as *mut _, length as usize, protection, flags, -1, 0) };
    assert_eq!(mapped as u64, address);
}

fn sample_drift(registers: &mut [i64]) -> bool {
    /// More than any one block takes.
    const BUDGET: i32 = 300;
    let next = &mut registers[libc::REG_RIP as usize];
    if *next as u64 != Machine::DRIFT_SERVICE {
        return false;
    }
    // SAFETY: the control block is mapped, and code that counts has had its origins placed.
    unsafe {
        let Control { thread, origins, .. } = &mut *(CONTROL as *mut Control);
        let origin = *origins as usize + Origin::SIZE * thread.staging.drift_site as usize;
        let origin = Origin::numbered(&*(origin as *const [u8; Origin::SIZE]), 0);
        thread.staging.branch_target = origin.map_or(0, |it| it.translated.into());
        thread.block.slow_budgets.fill(BUDGET);
    }
    *next = RETURN as i64;
    true
}

fn catch_faults() {
    /// Runs with a foreign FS base, so it must not touch thread-local storage.
    extern "C" fn on_fault(_: i32, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
        // SAFETY: the kernel passes a valid context, and both words are mapped.
        unsafe {
            let registers = &mut (*context).uc_mcontext.gregs;
            if sample_drift(registers) {
                return;
            }
            *(ENDING as *mut Ending) = Ending::Faulted;
            let announced = std::mem::take(&mut *(ON_FAULT as *mut i64));
            (*context).uc_mcontext.gregs[libc::REG_RIP as usize] =
                if announced == 0 { leave as *const () as i64 } else { announced };
        }
    }
    let stack = vec![0u8; 1 << 17].leak();
    let stack =
        libc::stack_t { ss_sp: stack.as_mut_ptr().cast(), ss_flags: 0, ss_size: stack.len() };
    // SAFETY: the stack is never freed.
    assert_eq!(unsafe { libc::sigaltstack(&stack, std::ptr::null_mut()) }, 0);
    for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL] {
        handle(signal, on_fault);
    }
}

pub fn handle(
    signal: i32,
    handler: extern "C" fn(i32, *mut libc::siginfo_t, *mut libc::ucontext_t),
) {
    // SAFETY: an all-zero `sigaction` is valid, and the handler has the type that the flags announce.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        assert_eq!(libc::sigaction(signal, &action, std::ptr::null_mut()), 0);
    }
}

macro_rules! with_state {
    ($($line:literal),* $(,)?) => {
        naked_asm!(
            $($line,)*
            "/* {entry} {gs_base} */",
            x87 = const REGISTERS + offset_of!(Registers, x87) as u64,
            vectors = const REGISTERS + offset_of!(Registers, vectors) as u64,
            opmasks = const REGISTERS + offset_of!(Registers, opmasks) as u64,
            has_avx512 = const REGISTERS + offset_of!(Registers, has_avx512) as u64,
            general = const REGISTERS + offset_of!(Registers, general) as u64,
            flags = const REGISTERS + offset_of!(Registers, flags) as u64,
            fs_base = const REGISTERS + offset_of!(Registers, fs_base) as u64,
            entry = const CONTROL + offset_of!(Control, entry) as u64,
            host_stack = const CONTROL + offset_of!(Control, host_stack) as u64,
            host_fs_base = const CONTROL + offset_of!(Control, host_fs_base) as u64,
            gs_base = const GS_BASE,
        )
    };
}

/// # Safety
///
/// The state must be filled in, and its code must end in a jump to [`leave`].
#[unsafe(naked)]
unsafe extern "C" fn enter() {
    with_state!(
        ".irp r, rbx,rbp,r12,r13,r14,r15; push \\r; .endr",
        "mov [{host_stack}], rsp",
        "rdfsbase rax; mov [{host_fs_base}], rax",
        "mov rax, [{fs_base}]; wrfsbase rax",
        "mov rax, {gs_base}; wrgsbase rax",
        "fxrstor64 [{x87}]",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; vmovdqa ymm\\n, [{vectors} + 64 * \\n]; .endr",
        "cmp byte ptr [{has_avx512}], 0; je 2f",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "vmovdqa64 zmm\\n, [{vectors} + 64 * \\n]; .endr",
        ".irp n, 0,1,2,3,4,5,6,7; kmovq k\\n, qword ptr [{opmasks} + 8 * \\n]; .endr; 2:",
        "push qword ptr [{flags}]; popfq",
        ".set .Lslot, {general}",
        ".irp r, rax,rcx,rdx,rbx,rsp,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15",
        "mov \\r, [.Lslot]; .set .Lslot, .Lslot + 8",
        ".endr",
        "jmp qword ptr [{entry}]",
    )
}

/// # Safety
///
/// Only to be jumped to, after [`enter`].
#[unsafe(naked)]
unsafe extern "C" fn leave() {
    with_state!(
        ".set .Lslot, {general}",
        ".irp r, rax,rcx,rdx,rbx,rsp,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15",
        "mov [.Lslot], \\r; .set .Lslot, .Lslot + 8",
        ".endr",
        "mov rsp, [{host_stack}]",
        "pushfq; pop qword ptr [{flags}]",
        "push 0; popfq",
        "fxsave64 [{x87}]",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; vmovdqa [{vectors} + 64 * \\n], ymm\\n; .endr",
        "cmp byte ptr [{has_avx512}], 0; je 2f",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "vmovdqa64 [{vectors} + 64 * \\n], zmm\\n; .endr",
        ".irp n, 0,1,2,3,4,5,6,7; kmovq qword ptr [{opmasks} + 8 * \\n], k\\n; .endr; 2:",
        "fninit; vzeroupper; push 0x1f80; ldmxcsr [rsp]; pop rax",
        "rdfsbase rax; mov [{fs_base}], rax",
        "mov rax, [{host_fs_base}]; wrfsbase rax",
        ".irp r, r15,r14,r13,r12,rbp,rbx; pop \\r; .endr",
        "ret",
    )
}
