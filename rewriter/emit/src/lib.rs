//! One instruction and its tags in, code out.
//!
//! Invariants of every translation:
//!
//! - It leaves live registers, live flags and the values in memory as the original would.
//! - The tags of live registers and of memory cover every byte that is computed from a secret, by the
//!   rules in [`tags::rules`].
//! - No tagged byte reaches memory but under a fresh mask, or beside a nonce.
//! - It leaves the red zone alone.
//! - It stays right if other threads run while it waits for a page: see [`memory::claims`].
//!
//! The baseline and optimized code are the same translation, with less or more [`tags::Knowledge`].

#![no_std]

extern crate alloc;

/// Emits the instruction with this `Code` and these operands.
#[macro_export]
macro_rules! emit {
    ($to:expr, $code:expr) => {
        $to.assembler.emit(Ok(iced_x86::Instruction::with($code)))
    };
    ($to:expr, $code:expr, $a:expr) => {
        $to.assembler.emit(iced_x86::Instruction::with1($code, $a))
    };
    ($to:expr, $code:expr, $a:expr, $b:expr) => {
        $to.assembler.emit(iced_x86::Instruction::with2($code, $a, $b))
    };
    ($to:expr, $code:expr, $a:expr, $b:expr, $c:expr) => {
        $to.assembler.emit(iced_x86::Instruction::with3($code, $a, $b, $c))
    };
    ($to:expr, $code:expr, $a:expr, $b:expr, $c:expr, $d:expr) => {
        $to.assembler.emit(iced_x86::Instruction::with4($code, $a, $b, $c, $d))
    };
}

/// The [`Address`] of a field of `cfx_abi::thread::ThreadPages`.
#[macro_export]
macro_rules! thread {
    ($($field:ident).+) => {
        $crate::Address::in_thread(
            core::mem::offset_of!(cfx_abi::thread::ThreadPages, $($field).+),
        )
    };
}

pub mod address;
mod emitter;
pub mod guards;
pub mod instructions;
pub mod kept;
pub mod memory;
pub mod reserved;
pub mod scratch;
pub mod services;
mod site;
pub mod tags;

pub use address::Address;
pub use emitter::{Emitter, Generator};
pub use site::{Expect, Site};
