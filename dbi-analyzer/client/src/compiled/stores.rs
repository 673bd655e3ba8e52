//! The compiled form of a store: it changes taint, counts, and announces blocks to the thread's queue.
//!
//! Taint is handled in a window that starts at the store's first block. A hardened program stores whole
//! granules, and any other store near its secrets is left to the interpreter.

use alloc::boxed::Box;
use core::mem::offset_of;

use cfx_abi::layout::ARENA;
use cfx_abi::tags::GRANULE;
use cfx_journal::records::Site;
use cfx_taint::compile::Condition::{Below, NotBelow, NotZero, Zero};
use cfx_taint::compile::{ADDRESS, Assembler, Label, TAINT, at};
use cfx_taint::ones;
use iced_x86::Register::{
    self, AX, CL, CX, DI, EAX, ECX, EDI, ESI, R8, R9, R10, R11, R12, R12W, R13, RAX, RCX, RDX,
};
use iced_x86::{Code, MemoryOperand};

use super::handover::thread_field;
use super::loads::{entry_field, find_page, find_page_with, read_taint};
use crate::code::spills::UNUSED_MASK;
use crate::memory::history::BLOCK;
use crate::memory::queue::Write;
use crate::process::process;
use crate::thread::segment_base_operand;

/// Points at the window's taint.
const WINDOW: Register = R8;
const SHAPE: Register = R9;
const SITE: Register = R10;
const WRITE: Register = R11;
/// In a hardened program: the window's secrets after the store, and a pointer to its marks.
const SECRET: Register = R12;
const MARKS: Register = R13;

/// Sets of bytes in the window, for a store of one length at one offset.
#[repr(C)]
struct Shape {
    stored: u64,
    /// The other bytes of the granules that it touches, were those of 32 bits or of 64.
    beside32: u64,
    beside64: u64,
    /// The bytes of all other granules.
    elsewhere: u64,
}

macro_rules! field {
    ($register:expr, $structure:ty, $($name:tt)+) => {
        at($register, offset_of!($structure, $($name)+) as i64)
    };
}

fn shapes(len: u32) -> &'static [Shape; BLOCK as usize] {
    Box::leak(Box::new(core::array::from_fn(|offset| {
        let (start, end) = (offset as u32, offset as u32 + len);
        let stored = ones(len) << start;
        let beside =
            |size: u32| ones(end.next_multiple_of(size)) & !ones(start - start % size) & !stored;
        Shape { stored, beside32: beside(4), beside64: beside(8), elsewhere: !(stored | beside(8)) }
    })))
}

pub fn count_unless_zero(code: &mut Assembler, count: MemoryOperand, value: Register) {
    code.cmp(value, 1);
    code.sbb(count, -1);
}

/// A routine that takes the site in `rax`. Where it does nothing, it sets the carry flag and keeps
/// [`ADDRESS`] and [`TAINT`].
pub fn store(code: &mut Assembler, len: u32) {
    let [near_secrets, public, done, refused] = [(); _].map(|()| code.label());
    let is_hardened = process().is_hardened;
    let saved = &[WINDOW, SHAPE, SITE, WRITE, SECRET, MARKS][..if is_hardened { 6 } else { 4 }];
    let leave = |code: &mut Assembler, carry| {
        code.pop_all(saved);
        code.none(carry);
        code.none(Code::Retnq);
    };
    store_without_change(code, len);
    code.push_all(saved);
    code.mov(SITE, RAX);
    code.mov(ECX, ESI);
    code.and(ECX, BLOCK as i32 - 1);
    code.constant(SHAPE, shapes(len).as_ptr() as u64);
    code.mov(RAX, RCX);
    code.shift_left(RAX, size_of::<Shape>().ilog2() as i32);
    code.add(SHAPE, RAX);
    read_window(code, len, refused);
    if is_hardened {
        store_masks(code, len, done, refused);
    }
    code.test(TAINT, TAINT);
    code.jump_if(NotZero, near_secrets);
    code.mov(WRITE, field!(SHAPE, Shape, stored));
    code.or(WRITE, field!(SHAPE, Shape, beside64));
    code.test(RAX, WRITE);
    code.jump_if(Zero, public);

    code.bind(near_secrets);
    code.cmp(entry_field!(takes_secrets), 0);
    code.jump_if(Zero, refused);
    code.mov(WRITE, thread_field!(judge.queue.next));
    code.cmp(WRITE, thread_field!(judge.queue.limit));
    code.jump_if(NotBelow, refused);
    if is_hardened {
        code.cmp(field!(SHAPE, Shape, beside64), 0);
        code.jump_if(NotZero, refused);
        code.one(Code::Push_r64, MARKS);
    }
    change_taint(code, len);
    announce(code);
    if is_hardened {
        code.one(Code::Pop_r64, MARKS);
    }
    code.bind(public);
    if is_hardened {
        code.mov(RAX, field!(SHAPE, Shape, elsewhere));
        change_window(code, len, MARKS, Change::And);
    }
    code.bind(done);
    leave(code, Code::Clc);
    code.bind(refused);
    leave(code, Code::Stc);
}

/// Sets [`MARKS`], and falls through unless the page holds masks.
fn store_masks(code: &mut Assembler, len: u32, done: Label, refused: Label) {
    let holds_data = code.label();
    code.mov(MARKS, WINDOW);
    code.sub(MARKS, entry_field!(taint));
    code.add(MARKS, entry_field!(marks));
    code.cmp(entry_field!(holds_masks), 0);
    code.jump_if(Zero, holds_data);
    code.test(TAINT, TAINT);
    code.jump_if(NotZero, refused);
    code.cmp(entry_field!(takes_secrets), 0);
    code.jump_if(Zero, refused);
    code.mov(RAX, field!(SHAPE, Shape, stored));
    change_window(code, len, MARKS, Change::Or);
    code.jump(done);
    code.bind(holds_data);
}

enum Change {
    And,
    Or,
}

/// Combines the window's bits at `bits` with `rax`, and reaches no further than it must.
fn change_window(code: &mut Assembler, len: u32, bits: Register, change: Change) {
    let [and, or] = match window_bits(len) {
        ..=16 => [(Code::And_rm16_r16, AX), (Code::Or_rm16_r16, AX)],
        17..=32 => [(Code::And_rm32_r32, EAX), (Code::Or_rm32_r32, EAX)],
        _ => [(Code::And_rm64_r64, RAX), (Code::Or_rm64_r64, RAX)],
    };
    let (operation, value) = if matches!(change, Change::And) { and } else { or };
    code.two(operation, at(bits, 0), value);
}

/// Returns from the routine after the two commonest stores, both aligned: a public one among public bytes,
/// and a secret one among secrets. Falls through for any other, with only `rcx` and `rdx` changed.
fn store_without_change(code: &mut Assembler, len: u32) {
    let is_hardened = process().is_hardened;
    let [public, other] = [(); _].map(|()| code.label());
    // The store with its neighbours.
    let span = len.max(GRANULE as u32);
    code.test(ESI, len as i32 - 1);
    code.jump_if(NotZero, other);
    find_page_with(code, RCX, ADDRESS, 1, other);
    code.mov(RCX, ADDRESS);
    code.shift_left(RCX, -3);
    code.add(RCX, entry_field!(taint));
    read_taint(code, RCX, RCX, span);
    code.test(EDI, EDI);
    code.jump_if(Zero, public);
    if len <= BLOCK as u32 && (!is_hardened || len == span) {
        code.cmp(EDI, ones(len) as i32);
        code.jump_if(NotZero, other);
        code.cmp(ECX, ones(span) as i32);
        code.jump_if(NotZero, other);
        code.cmp(entry_field!(takes_secrets), 0);
        code.jump_if(Zero, other);
        code.mov(RCX, thread_field!(judge.queue.next));
        code.cmp(RCX, thread_field!(judge.queue.limit));
        code.jump_if(NotBelow, other);
        count_secret_among_secrets(code, len);
        announce_in_one_block(code, len);
        code.none(Code::Clc);
        code.none(Code::Retnq);
    } else {
        code.jump(other);
    }
    code.bind(public);
    code.test(ECX, ECX);
    code.jump_if(NotZero, other);
    if is_hardened {
        change_marks(code, len, other);
    }
    code.none(Code::Clc);
    code.none(Code::Retnq);
    code.bind(other);
}

/// For an aligned public store among public bytes.
fn change_marks(code: &mut Assembler, len: u32, other: Label) {
    let [of_masks, changed] = [(); _].map(|()| code.label());
    let (operation, all) = match len {
        ..=8 => (Code::Mov_rm8_imm8, 0xff),
        16 => (Code::Mov_rm16_imm16, 0xffff),
        _ => (Code::Mov_rm32_imm32, -1),
    };
    code.mov(RCX, ADDRESS);
    code.shift_left(RCX, -3);
    code.add(RCX, entry_field!(marks));
    code.cmp(entry_field!(holds_masks), 0);
    code.jump_if(NotZero, if len < GRANULE as u32 { other } else { of_masks });
    code.two(operation, at(RCX, 0), 0);
    code.jump(changed);
    code.bind(of_masks);
    code.cmp(entry_field!(takes_secrets), 0);
    code.jump_if(Zero, other);
    code.two(operation, at(RCX, 0), all);
    code.bind(changed);
}

fn count_secret_among_secrets(code: &mut Assembler, len: u32) {
    for (count, happens) in [
        (field!(RAX, Site, secret_stores), true),
        (field!(RAX, Site, secret_overwrites), true),
        (field!(RAX, Site, splits32), len < 4),
        (field!(RAX, Site, splits64), len < 8),
    ] {
        if happens {
            code.add(count, 1);
        }
    }
}

/// Like [`announce`], with the site in `rax` and the write at `rcx`.
fn announce_in_one_block(code: &mut Assembler, len: u32) {
    let write = TAINT;
    code.mov(write, RCX);
    code.mov(field!(write, Write, site), RAX);
    code.mov(ECX, ESI);
    code.and(ECX, BLOCK as i32 - 1);
    code.sub(ADDRESS, RCX);
    if process().is_hardened {
        code.constant(RAX, ones(len));
        code.two(Code::Shl_rm64_CL, RAX, CL);
        code.two(Code::Mov_rm16_r16, field!(write, Write, attempt.touched), AX);
        code.two(Code::Mov_rm16_r16, field!(write, Write, attempt.secret), AX);
        code.mov(RCX, ADDRESS);
        code.shift_left(RCX, -3);
        code.add(RCX, entry_field!(marks));
        code.one(Code::Not_rm32, EAX);
        code.one(Code::Push_r64, RAX);
        note_marks(code, write, RCX);
        code.one(Code::Pop_r64, RAX);
        code.two(Code::And_rm16_r16, at(RCX, 0), AX);
    }
    describe_block(code, write);
    code.mov(thread_field!(judge.queue.next), write);
}

/// Changes `rax`.
fn note_marks(code: &mut Assembler, write: Register, marks: Register) {
    code.two(Code::Movzx_r32_rm16, EAX, at(marks, 0));
    code.two(Code::Mov_rm16_r16, field!(write, Write, attempt.marks), AX);
}

/// Fills in the write for the block at [`ADDRESS`], but for its site and its sets of bytes, and steps to
/// the next one.
fn describe_block(code: &mut Assembler, write: Register) {
    const _: () = assert!(offset_of!(Write, is_last) == offset_of!(Write, class) + 1);
    code.mov(field!(write, Write, block), ADDRESS);
    // The store is an ordinary one, and this is not yet its last block.
    code.two(Code::Mov_rm16_imm16, field!(write, Write, class), 0);
    code.mov(EAX, thread_field!(calls.context));
    code.mov(field!(write, Write, context), EAX);
    copy_block(code, field!(write, Write, before), ADDRESS);
    if process().is_hardened {
        code.mov(RCX, entry_field!(masks));
        code.add(RCX, ADDRESS);
        copy_block(code, field!(write, Write, attempt.masks), RCX);
    }
    code.add(write, size_of::<Write>() as i32);
}

/// Leaves the window's taint in `rax`, and the page's entry in `rdx`.
fn read_window(code: &mut Assembler, len: u32, missing: Label) {
    find_page(code, ADDRESS, len, missing);
    code.mov(WINDOW, ADDRESS);
    code.shift_left(WINDOW, -3);
    code.and(WINDOW, -2);
    code.add(WINDOW, entry_field!(taint));
    read_taint(code, RAX, WINDOW, window_bits(len));
}

fn window_bits(len: u32) -> u32 {
    BLOCK as u32 - 1 + len
}

/// Counts too. Leaves in [`TAINT`] the bytes of the window whose blocks are to be judged.
fn change_taint(code: &mut Assembler, len: u32) {
    let [changed, counted] = [(); _].map(|()| code.label());
    count_unless_zero(code, field!(SITE, Site, secret_stores), TAINT);
    code.two(Code::Shl_rm64_CL, TAINT, CL);
    code.mov(RCX, RAX);
    code.and(RCX, field!(SHAPE, Shape, stored));
    count_unless_zero(code, field!(SITE, Site, secret_overwrites), RCX);
    if process().is_hardened {
        code.mov(SECRET, TAINT);
        code.or(TAINT, RCX);
        code.xor(RCX, SECRET);
    } else {
        code.xor(RCX, TAINT);
    }
    code.jump_if(Zero, changed);
    match window_bits(len) {
        ..=16 => code.two(Code::Xor_rm16_r16, at(WINDOW, 0), CX),
        17..=32 => code.xor(at(WINDOW, 0), ECX),
        _ => code.xor(at(WINDOW, 0), RCX),
    }
    code.bind(changed);
    code.and(RAX, field!(SHAPE, Shape, beside64));
    code.jump_if(Zero, counted);
    code.add(field!(SITE, Site, splits64), 1);
    code.mov(RCX, RAX);
    code.and(RCX, field!(SHAPE, Shape, beside32));
    count_unless_zero(code, field!(SITE, Site, splits32), RCX);
    code.or(TAINT, RAX);
    code.bind(counted);
}

/// See [`crate::memory::queue::Queue::announce`].
fn announce(code: &mut Assembler) {
    let [block, next_block] = [(); _].map(|()| code.label());
    let is_hardened = process().is_hardened;
    code.and(ADDRESS, -(BLOCK as i32));
    code.bind(block);
    code.two(Code::Test_rm16_r16, DI, DI);
    code.jump_if(Zero, next_block);
    code.mov(field!(WRITE, Write, site), SITE);
    if is_hardened {
        code.two(Code::Mov_rm16_r16, field!(WRITE, Write, attempt.touched), DI);
        code.two(Code::Mov_rm16_r16, field!(WRITE, Write, attempt.secret), R12W);
        note_marks(code, WRITE, MARKS);
    }
    describe_block(code, WRITE);
    code.bind(next_block);
    code.add(ADDRESS, BLOCK as i32);
    if is_hardened {
        code.add(MARKS, BLOCK as i32 / 8);
        code.shift_left(SECRET, -(BLOCK as i32));
    }
    code.shift_left(TAINT, -(BLOCK as i32));
    code.jump_if(NotZero, block);
    code.mov(thread_field!(judge.queue.next), WRITE);
}

/// After [`store`], for a spill: see [`crate::memory::freshness::Attempt::masks`].
pub fn note_unused_mask(code: &mut Assembler, len: u32) {
    let [write, next, done] = [(); _].map(|()| code.label());
    code.mov(RCX, thread_field!(judge.queue.unconcluded));
    code.bind(write);
    code.cmp(RCX, thread_field!(judge.queue.next));
    code.jump_if(NotBelow, done);
    code.mov(RAX, field!(RCX, Write, block));
    code.constant(RDX, ARENA.end);
    code.cmp(RAX, RDX);
    code.jump_if(Below, next);
    // Spills are aligned to their length.
    code.and(EAX, (len.max(BLOCK as u32) - BLOCK as u32) as i32);
    code.add(RAX, segment_base_operand(Register::FS));
    code.mov(RAX, at(RAX, UNUSED_MASK as i64));
    code.mov(field!(RCX, Write, attempt.masks), RAX);
    code.bind(next);
    code.add(RCX, size_of::<Write>() as i32);
    code.jump(write);
    code.bind(done);
}

/// A routine like [`crate::memory::queue::Queue::conclude`], from the write that `rcx` points at.
pub fn conclude(code: &mut Assembler) {
    let write = code.label();
    code.bind(write);
    code.mov(RDX, field!(RCX, Write, block));
    copy_block(code, field!(RCX, Write, after), RDX);
    code.mov(RAX, RCX);
    code.add(RCX, size_of::<Write>() as i32);
    code.cmp(RCX, thread_field!(judge.queue.next));
    code.jump_if(Below, write);
    code.two(Code::Mov_rm8_imm8, field!(RAX, Write, is_last), 1);
    code.mov(thread_field!(judge.queue.unconcluded), RCX);
    code.none(Code::Retnq);
}

/// Through `rax`: the vector registers are the program's.
fn copy_block(code: &mut Assembler, to: MemoryOperand, from: Register) {
    for half in [0, 8] {
        code.mov(RAX, at(from, half));
        code.mov(at(to.base, to.displacement + half), RAX);
    }
}
