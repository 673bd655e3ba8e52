//! Runs one instruction on the processor, from a given state.

use std::arch::global_asm;
use std::mem::offset_of;
use std::ptr;

/// The harness lies far from every other mapping, so a stray access faults.
const CODE: u64 = 0x2000_0000;
const EMPTY_AREA: u64 = CODE + 0x1000;
const STATE: u64 = CODE + 0x2000;
pub const MEMORY: u64 = CODE + 0x4000;
pub const MEMORY_SIZE: usize = 2048;
const MAPPED: usize = 0x5000;

const AVX512_COMPONENTS: u32 = 0xe0;

pub const STATUS_FLAGS: u64 = 0xd5;
pub const OVERFLOW_FLAG: u64 = 0x800;
pub const DIRECTION_FLAG: u64 = 0x400;

#[derive(Clone, PartialEq)]
#[repr(C)]
pub struct Registers {
    pub general: [u64; 16],
    pub vectors: [[u8; 32]; 16],
    pub flags: u64,
    /// Before, the top four x87 registers as doubles. Afterwards, the image that `fnsave` stores.
    pub x87: [u8; 112],
}

#[derive(Clone, PartialEq)]
pub struct State {
    pub registers: Registers,
    pub memory: [u8; MEMORY_SIZE],
}

global_asm!(
    ".section .rodata.harness",
    "harness_start:",
    ".irp register, rbx,rbp,r12,r13,r14,r15",
    "push \\register",
    ".endr",
    "mov [{saved_stack}], rsp",
    // `xsave` would show what this test's own C library has left in the registers of AVX-512.
    "mov eax, {avx512}; xor edx, edx; xrstor [{empty_area}]",
    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
    "vmovdqu ymm\\n, [{vectors} + 32 * \\n]",
    ".endr",
    // MMX instructions show the registers that the stack does not reach, so those are zeroed.
    ".rept 8; fldz; .endr",
    "fninit",
    ".irp n, 0,1,2,3",
    "fld qword ptr [{x87} + 8 * \\n]",
    ".endr",
    "push 0x1f80; ldmxcsr [rsp]",
    "push qword ptr [{flags}]; popfq",
    ".set slot, {general}",
    ".irp register, rax,rcx,rdx,rbx,rsp,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15",
    "mov \\register, [slot]; .set slot, slot + 8",
    ".endr",
    "harness_instruction:",
    ".fill 15, 1, 0x90",
    ".set slot, {general}",
    ".irp register, rax,rcx,rdx,rbx,rsp,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15",
    "mov [slot], \\register; .set slot, slot + 8",
    ".endr",
    "mov eax, 1",
    "harness_end_of_trial:",
    "mov rsp, [{saved_stack}]",
    "pushfq; pop qword ptr [{flags}]; cld",
    "fnsave [{x87}]",
    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
    "vmovdqu [{vectors} + 32 * \\n], ymm\\n",
    ".endr",
    "vzeroupper",
    ".irp register, r15,r14,r13,r12,rbp,rbx",
    "pop \\register",
    ".endr",
    "ret",
    "harness_end:",
    ".globl harness_start, harness_instruction, harness_end_of_trial, harness_end",
    ".text",
    avx512 = const AVX512_COMPONENTS,
    empty_area = const EMPTY_AREA,
    general = const STATE as usize + offset_of!(Registers, general),
    vectors = const STATE as usize + offset_of!(Registers, vectors),
    flags = const STATE as usize + offset_of!(Registers, flags),
    x87 = const STATE as usize + offset_of!(Registers, x87),
    saved_stack = const STATE as usize + size_of::<Registers>(),
);

unsafe extern "C" {
    static harness_start: u8;
    static harness_instruction: u8;
    static harness_end_of_trial: u8;
    static harness_end: u8;
}

/// Where a label lies in the harness's running copy.
fn placed(label: *const u8) -> u64 {
    CODE + (label as u64 - &raw const harness_start as u64)
}

pub fn instruction_address() -> u64 {
    placed(&raw const harness_instruction)
}

extern "C" fn on_fault(_: i32, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
    // SAFETY: the kernel passes a valid context.
    let registers = unsafe { &mut (*context).uc_mcontext.gregs };
    assert_eq!(registers[libc::REG_RIP as usize] as u64, instruction_address());
    registers[libc::REG_RIP as usize] = placed(&raw const harness_end_of_trial) as i64;
    registers[libc::REG_RAX as usize] = 0;
}

/// There can be one in a process.
pub struct Processor(());

impl Processor {
    pub fn new() -> Self {
        let access = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        let stack = vec![0u8; 1 << 16].leak();
        // SAFETY: the mapping is new and holds the harness, and the handler gets a stack of its own.
        unsafe {
            assert_eq!(libc::mmap(CODE as _, MAPPED, access, flags, -1, 0) as u64, CODE);
            let len = placed(&raw const harness_end) - CODE;
            ptr::copy(&raw const harness_start, CODE as *mut u8, len as usize);
            let stack = libc::stack_t {
                ss_sp: stack.as_mut_ptr().cast(),
                ss_flags: 0,
                ss_size: stack.len(),
            };
            assert_eq!(libc::sigaltstack(&stack, ptr::null_mut()), 0);
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_fault as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
                assert_eq!(libc::sigaction(signal, &action, ptr::null_mut()), 0);
            }
        }
        Self(())
    }

    /// The instruction must not branch or change state that the harness does not restore.
    pub fn load(&mut self, instruction: &[u8]) {
        let mut padded = [0x90; 15];
        padded[..instruction.len()].copy_from_slice(instruction);
        // SAFETY: the harness has 15 bytes of room there.
        unsafe { (instruction_address() as *mut [u8; 15]).write(padded) };
    }

    /// `None` if the instruction faults.
    pub fn run(&mut self, state: &State) -> Option<State> {
        let (registers, memory) = (STATE as *mut Registers, MEMORY as *mut [u8; MEMORY_SIZE]);
        // SAFETY: all of these lie in the mapping, and the harness keeps to the C calling convention.
        unsafe {
            registers.write(state.registers.clone());
            memory.write(state.memory);
            let harness: extern "C" fn() -> u32 = std::mem::transmute(CODE as *const ());
            (harness() == 1).then(|| State { registers: registers.read(), memory: memory.read() })
        }
    }
}
