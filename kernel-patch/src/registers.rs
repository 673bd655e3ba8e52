//! A processor's registers, as QEMU's gdb stub lays them out.

use anyhow::{Result, ensure};
use iced_x86::Register;

/// The general registers, by the stub's numbers.
pub const NAMES: [&str; 16] = [
    "rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15",
];
pub const RAX: usize = 0;
pub const RBX: usize = 1;
pub const RCX: usize = 2;
pub const RDI: usize = 5;
pub const RSP: usize = 7;
pub const R11: usize = 11;
pub const RIP: usize = 16;

/// The stub's numbers in the order of the instruction encoding.
const BY_ENCODING: [usize; 16] = [0, 2, 3, 1, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];

// Byte offsets in the reply to `g`.
const FS_BASE: usize = 164;
const GS_BASE: usize = 172;
const CR3: usize = 204;
const CR4: usize = 212;

#[derive(PartialEq)]
pub struct Registers {
    pub general: [u64; 16],
    pub rip: u64,
    pub cr3: u64,
    pub five_level_paging: bool,
    fs_base: u64,
    gs_base: u64,
}

impl Registers {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() >= CR4 + 8, "the gdb stub sent too few registers");
        let word = |at: usize| u64::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        Ok(Self {
            general: std::array::from_fn(|number| word(8 * number)),
            rip: word(8 * RIP),
            cr3: word(CR3),
            five_level_paging: word(CR4) & 1 << 12 != 0,
            fs_base: word(FS_BASE),
            gs_base: word(GS_BASE),
        })
    }

    pub fn rsp(&self) -> u64 {
        self.general[RSP]
    }

    /// What a register adds to an address: its value, or for a segment its base.
    pub(crate) fn address_part(&self, register: Register) -> Option<u64> {
        match register {
            Register::FS => Some(self.fs_base),
            Register::GS => Some(self.gs_base),
            _ if register.is_segment_register() => Some(0),
            _ if register.is_gpr() => {
                Some(self.general[BY_ENCODING[register.full_register().number()]])
            }
            _ => None,
        }
    }
}
