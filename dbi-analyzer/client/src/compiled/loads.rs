//! The compiled forms of reading taint, and of [`crate::memory::pointers`].

use core::mem::offset_of;

use cfx_abi::layout::PAGE;
use cfx_taint::compile::Condition::{Below, NotAbove, NotBelow, NotZero, Zero};
use cfx_taint::compile::{ADDRESS, Assembler, Label, TAINT, at};
use cfx_taint::ones;
use iced_x86::Register::{self, CL, DIL, EAX, ECX, EDI, ESI, R8, R9, RAX, RCX, RDX};
use iced_x86::{Code, MemoryOperand};

use super::cache::{ENTRIES, Entry};
use super::handover::thread_field;
use crate::memory::pointers::{self, LOWEST_ADDRESS, REGION_BITS};
use crate::memory::shadow::ADDRESS_LIMIT;
use crate::process::process;

/// The answers of [`is_writable`].
const NOT_WRITABLE: i32 = 0;
pub const WRITABLE: i32 = 1;
const UNKNOWN: i32 = 2;

const IN_PAGE: i32 = PAGE as i32 - 1;

/// The operand for a field of the cache's entry that `rdx` points at.
macro_rules! entry_field {
    ($name:ident) => {
        at(RDX, core::mem::offset_of!($crate::compiled::cache::Entry, $name) as i64)
    };
}
pub(super) use entry_field;

fn point_at_entry(code: &mut Assembler, entry: Register, address: Register) {
    let size_bits = size_of::<Entry>().ilog2();
    code.mov(entry.full_register32(), address.full_register32());
    code.shift_left(entry, size_bits as i32 - PAGE.ilog2() as i32);
    code.and(entry.full_register32(), (ENTRIES as i32 - 1) << size_bits);
    code.add(entry, thread_field!(handover.page_cache));
}

/// Points `rdx` at the entry for the page that holds all the bytes. Changes `rax`.
pub fn find_page(code: &mut Assembler, address: Register, len: u32, missing: Label) {
    find_page_with(code, RAX, address, len, missing);
}

pub fn find_page_with(
    code: &mut Assembler,
    spare: Register,
    address: Register,
    len: u32,
    missing: Label,
) {
    point_at_entry(code, RDX, address);
    code.two(Code::Lea_r64_m, spare, at(address, i64::from(len) - 1));
    code.or(spare, IN_PAGE);
    code.cmp(spare, entry_field!(page));
    code.jump_if(NotZero, missing);
}

/// Reads at least `bits` of taint, and few more: a read that overlaps a recent write has to wait for it.
pub fn read_taint(code: &mut Assembler, to: Register, from: Register, bits: u32) {
    match bits {
        ..=8 => code.two(Code::Movzx_r32_rm8, to.full_register32(), at(from, 0)),
        9..=16 => code.two(Code::Movzx_r32_rm16, to.full_register32(), at(from, 0)),
        17..=32 => code.mov(to.full_register32(), at(from, 0)),
        _ => code.mov(to, at(from, 0)),
    }
}

pub fn load(code: &mut Assembler, len: u32, give_up: Label) {
    find_page(code, ADDRESS, len, give_up);
    code.mov(RAX, ADDRESS);
    code.shift_left(RAX, -3);
    code.add(RAX, entry_field!(taint));
    read_taint(code, TAINT, RAX, 7 + len);
    code.mov(ECX, ESI);
    code.and(ECX, 7);
    code.two(Code::Shr_rm64_CL, TAINT, CL);
    match len {
        8 => code.two(Code::Movzx_r32_rm8, EDI, DIL),
        32 => code.mov(EDI, EDI),
        _ => code.and(EDI, ones(len) as i32),
    }
}

/// A routine like [`pointers::look_up`]. It sets the carry flag where it meets what may be a pointer.
pub fn look_up(code: &mut Assembler, len: u32, is_writable: u64) {
    let [next_word, pointer, holds_masks] = [(); _].map(|()| code.label());
    let is_hardened = process().is_hardened;
    if is_hardened {
        code.cmp(entry_field!(holds_masks), 0);
        code.jump_if(NotZero, holds_masks);
    }
    let (word, last_byte) = (R8, R9);
    let restore = |code: &mut Assembler| code.pop_all(&[word, last_byte]);
    code.push_all(&[word, last_byte]);
    code.mov(word, ADDRESS);
    code.and(word, -8);
    code.two(Code::Lea_r64_m, last_byte, at(ADDRESS, i64::from(len) - 1));
    code.bind(next_word);
    code.mov(RAX, at(word, 0));
    if is_hardened {
        code.mov(RCX, entry_field!(masks));
        code.xor(RAX, MemoryOperand::with_base_index(word, RCX));
    }
    code.call(is_writable);
    code.cmp(EAX, NOT_WRITABLE);
    code.jump_if(NotZero, pointer);
    code.add(word, 8);
    code.cmp(word, last_byte);
    code.jump_if(NotAbove, next_word);
    code.constant(TAINT, ones(len));
    restore(code);
    code.bind(holds_masks);
    code.none(Code::Clc);
    code.none(Code::Retnq);

    code.bind(pointer);
    restore(code);
    code.none(Code::Stc);
    code.none(Code::Retnq);
}

/// A routine that answers in `eax` for the value in `rax`, and changes only `rcx` besides.
pub fn is_writable(code: &mut Assembler) {
    let [may_be, no, unknown, known] = [(); _].map(|()| code.label());
    code.mov(RCX, RAX);
    code.shift_left(RCX, -(ADDRESS_LIMIT.ilog2() as i32));
    code.jump_if(NotZero, no);
    code.cmp(RAX, LOWEST_ADDRESS as i32);
    code.jump_if(NotBelow, may_be);
    code.bind(no);
    code.mov(EAX, NOT_WRITABLE);
    code.none(Code::Retnq);

    code.bind(may_be);
    code.constant(RCX, pointers::stale_flag() as u64);
    code.two(Code::Cmp_rm8_imm8, at(RCX, 0), 0);
    code.jump_if(NotZero, unknown);
    code.one(Code::Push_r64, RAX);
    code.shift_left(RAX, -(REGION_BITS as i32));
    code.constant(RCX, pointers::regions() as u64);
    code.two(Code::Cmp_rm8_imm8, MemoryOperand::with_base_index(RCX, RAX), 0);
    code.one(Code::Pop_r64, RAX);
    code.jump_if(Zero, no);
    point_at_entry(code, RCX, RAX);
    code.or(RAX, IN_PAGE);
    code.sub(RAX, at(RCX, offset_of!(Entry, pointee) as i64));
    code.cmp(RAX, 2);
    code.jump_if(Below, known);
    code.bind(unknown);
    code.mov(EAX, UNKNOWN);
    code.none(Code::Retnq);
    code.bind(known);
    code.xor(EAX, WRITABLE);
    code.none(Code::Retnq);
}
