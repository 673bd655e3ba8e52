//! The kernel's signal frame on x86-64.

use core::arch::asm;

use linux_raw_sys::general::{SIGSYS, SYS_SECCOMP};

use super::masks::SignalSet;

/// Where in the `xsave` area of a frame the kernel puts a magic number and the area's size.
pub const SIZE_WORDS: u64 = 464;
const LEGACY_STATE_SIZE: usize = 512;
const EXTENDED_STATE_MAGIC: u32 = 0x4650_5853;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Info {
    pub signal: u32,
    errno: u32,
    /// Positive if the kernel raised the signal.
    pub code: i32,
    padding: u32,
    pub address: u64,
    /// For SIGSYS.
    pub system_call: u32,
    rest: [u32; 25],
}

impl Info {
    pub fn is_from_seccomp(&self) -> bool {
        (self.signal, self.code) == (SIGSYS, SYS_SECCOMP as i32)
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Stack {
    pub start: u64,
    /// An `int`, and padding.
    pub flags: u64,
    pub size: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Context {
    flags: u64,
    link: u64,
    pub stack: Stack,
    pub r8_to_r15: [u64; 8],
    pub rdi: u64,
    pub rsi: u64,
    pub rbp: u64,
    pub rbx: u64,
    pub rdx: u64,
    pub rax: u64,
    pub rcx: u64,
    pub rsp: u64,
    pub rip: u64,
    pub rflags: u64,
    segments: u64,
    fault_code: u64,
    fault: [u64; 3],
    pub vector_state: u64,
    reserved: [u64; 8],
    pub mask: SignalSet,
}

plain!(Info, Stack, Context);

/// The size of an `xsave` area, from its [`SIZE_WORDS`].
pub fn vector_state_size([magic, size]: [u32; 2]) -> usize {
    if magic == EXTENDED_STATE_MAGIC { size as usize } else { LEGACY_STATE_SIZE }
}

impl Context {
    /// The other flags may be secret, so they stay out of registers.
    pub fn set_trap_flag(&mut self, is_set: bool) {
        const TRAP_FLAG: u32 = 0x100;
        let set = if is_set { TRAP_FLAG } else { 0 };
        // SAFETY: only the field changes.
        unsafe {
            asm!(
                "and dword ptr [{flags}], {others}; or [{flags}], {set:e}",
                flags = in(reg) &raw mut self.rflags, others = const !TRAP_FLAG.cast_signed(), set = in(reg) set,
                options(nostack),
            );
        }
    }

    /// For a page fault.
    pub fn was_writing(&self) -> bool {
        self.fault_code & 2 != 0
    }

    /// By the processor's numbering.
    pub fn general(&mut self, number: usize) -> &mut u64 {
        match number {
            0 => &mut self.rax,
            1 => &mut self.rcx,
            2 => &mut self.rdx,
            3 => &mut self.rbx,
            4 => &mut self.rsp,
            5 => &mut self.rbp,
            6 => &mut self.rsi,
            7 => &mut self.rdi,
            _ => &mut self.r8_to_r15[number % 8],
        }
    }

    /// # Safety
    /// The kernel must have made this context, for the handler that is running.
    pub unsafe fn vector_state(&mut self) -> &mut [u8] {
        let (start, words) = (self.vector_state as *mut u8, self.vector_state + SIZE_WORDS);
        // SAFETY: the kernel saved the state there, and says in it how long it is.
        unsafe { core::slice::from_raw_parts_mut(start, vector_state_size(*(words as *const _))) }
    }
}
