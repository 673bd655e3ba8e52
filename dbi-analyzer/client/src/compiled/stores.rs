//! The compiled form of a store: it changes taint, counts, and announces blocks to the thread's queue.
//!
//! Taint is handled in a window that starts at the store's first block.

use alloc::boxed::Box;
use core::mem::offset_of;

use cfx_abi::layout::SHADOW_BASE;
use cfx_journal::records::Site;
use cfx_taint::compile::Condition::{Below, NotBelow, NotZero, Zero};
use cfx_taint::compile::{ADDRESS, Assembler, Label, TAINT, at};
use cfx_taint::ones;
use iced_x86::Register::{
    self, CL, CX, DI, EAX, ECX, EDI, ESI, R8, R9, R9W, R10, R11, RAX, RCX, RDX,
};
use iced_x86::{Code, MemoryOperand};

use super::handover::thread_field;
use super::loads::{entry_field, find_page, find_page_with, read_taint};
use crate::memory::history::BLOCK;
use crate::memory::judge::WIDE_BYTES;
use crate::memory::queue::Write;
use crate::process::process;

/// Points at the window's taint.
const WINDOW: Register = R8;
const SHAPE: Register = R9;
const SITE: Register = R10;
const WRITE: Register = R11;

/// Sets of bytes in the window, for a store of one length at one offset.
#[repr(C)]
struct Shape {
    stored: u64,
    /// The other bytes of the granules that it touches, for 32 and 64 bits and for the masking level.
    beside32: u64,
    beside64: u64,
    beside: u64,
}

macro_rules! field {
    ($register:expr, $structure:ty, $name:ident) => {
        at($register, offset_of!($structure, $name) as i64)
    };
}

fn shapes(len: u32) -> &'static [Shape; BLOCK as usize] {
    Box::leak(Box::new(core::array::from_fn(|offset| {
        let (start, end) = (offset as u32, offset as u32 + len);
        let stored = ones(len) << start;
        let beside =
            |size: u32| ones(end.next_multiple_of(size)) & !ones(start - start % size) & !stored;
        let granule = process().granule as u32;
        Shape { stored, beside32: beside(4), beside64: beside(8), beside: beside(granule) }
    })))
}

pub fn count_unless_zero(code: &mut Assembler, count: MemoryOperand, value: Register) {
    code.cmp(value, 1);
    code.sbb(count, -1);
}

/// A routine that takes the site in `rax`. Where it does nothing, it sets the carry flag and keeps
/// [`ADDRESS`] and [`TAINT`].
pub fn store(code: &mut Assembler, len: u32) {
    let [near_secrets, done, refused] = [(); _].map(|()| code.label());
    let leave = |code: &mut Assembler, carry| {
        code.pop_all(&[WINDOW, SHAPE, SITE, WRITE]);
        code.none(carry);
        code.none(Code::Retnq);
    };
    store_without_change(code, len);
    code.push_all(&[WINDOW, SHAPE, SITE, WRITE]);
    code.mov(SITE, RAX);
    code.mov(ECX, ESI);
    code.and(ECX, BLOCK as i32 - 1);
    code.constant(SHAPE, shapes(len).as_ptr() as u64);
    code.mov(RAX, RCX);
    code.shift_left(RAX, size_of::<Shape>().ilog2() as i32);
    code.add(SHAPE, RAX);
    if process().is_hardened {
        refuse_remasking(code, len, refused);
    }
    read_window(code, ADDRESS, len, refused);
    code.test(TAINT, TAINT);
    code.jump_if(NotZero, near_secrets);
    code.mov(WRITE, field!(SHAPE, Shape, stored));
    code.or(WRITE, field!(SHAPE, Shape, beside64));
    code.test(RAX, WRITE);
    code.jump_if(Zero, done);

    code.bind(near_secrets);
    code.cmp(entry_field!(takes_secrets), 0);
    code.jump_if(Zero, refused);
    code.mov(WRITE, thread_field!(judge.queue.next));
    code.cmp(WRITE, thread_field!(judge.queue.limit));
    code.jump_if(NotBelow, refused);
    if process().is_hardened {
        code.test(field!(SHAPE, Shape, beside), RAX);
        code.jump_if(NotZero, refused);
    }
    change_taint(code, len);
    announce(code);
    code.bind(done);
    leave(code, Code::Clc);
    code.bind(refused);
    leave(code, Code::Stc);
}

/// Returns from the routine after the two commonest stores, both aligned: a public one among public bytes,
/// and a secret one among secrets. Falls through for any other, with only `rcx` and `rdx` changed.
fn store_without_change(code: &mut Assembler, len: u32) {
    let (is_hardened, granule) = (process().is_hardened, process().granule as u32);
    if is_hardened && len < granule {
        return;
    }
    let [public, other] = [(); _].map(|()| code.label());
    // The store with its neighbours.
    let span = len.max(8);
    code.test(ESI, len as i32 - 1);
    code.jump_if(NotZero, other);
    find_page_with(code, RCX, ADDRESS, 1, other);
    code.mov(RCX, ADDRESS);
    code.shift_left(RCX, -3);
    code.add(RCX, entry_field!(taint));
    read_taint(code, RCX, RCX, span);
    code.test(EDI, EDI);
    code.jump_if(Zero, public);
    if len <= BLOCK as u32 {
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
    // The test has cleared the carry flag.
    code.none(Code::Retnq);
    code.bind(other);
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
    code.constant(RAX, ones(len));
    code.two(Code::Shl_rm64_CL, RAX, CL);
    describe_block(code, write, EAX, len < WIDE_BYTES);
    code.mov(thread_field!(judge.queue.next), write);
}

/// Fills in the write for the block at [`ADDRESS`], but for its site, and steps to the next one.
fn describe_block(code: &mut Assembler, write: Register, bytes: Register, may_be_narrow: bool) {
    code.mov(field!(write, Write, block), ADDRESS);
    // The upper half makes the store an ordinary one, and not yet the last.
    code.mov(field!(write, Write, bytes), bytes);
    code.mov(EAX, thread_field!(calls.context));
    code.mov(field!(write, Write, context), EAX);
    copy_block(code, field!(write, Write, before), ADDRESS);
    if may_be_narrow && process().is_hardened {
        code.mov(RCX, entry_field!(masks));
        code.add(RCX, ADDRESS);
        copy_block(code, field!(write, Write, masks), RCX);
    }
    code.add(write, size_of::<Write>() as i32);
}

/// Leaves the window's taint in `rax`, and the page's entry in `rdx`.
fn read_window(code: &mut Assembler, address: Register, len: u32, missing: Label) {
    find_page(code, address, len, missing);
    code.mov(WINDOW, address);
    code.shift_left(WINDOW, -3);
    code.and(WINDOW, -2);
    code.add(WINDOW, entry_field!(taint));
    read_taint(code, RAX, WINDOW, window_bits(len));
}

fn window_bits(len: u32) -> u32 {
    BLOCK as u32 - 1 + len
}

/// A store of masks that splits a secret granule concerns [`crate::memory::remasking`].
fn refuse_remasking(code: &mut Assembler, len: u32, refused: Label) {
    let [partial, harmless] = [(); _].map(|()| code.label());
    code.cmp(field!(SHAPE, Shape, beside), 0);
    code.jump_if(NotZero, partial);
    code.bind(harmless);

    code.begin_rare_path(partial);
    find_page(code, ADDRESS, len, refused);
    code.cmp(entry_field!(holds_masks), 0);
    code.jump_if(Zero, harmless);
    code.constant(WRITE, SHADOW_BASE.wrapping_neg());
    code.add(WRITE, ADDRESS);
    read_window(code, WRITE, len, refused);
    code.test(field!(SHAPE, Shape, beside), RAX);
    code.jump_if(NotZero, refused);
    code.jump(harmless);
    code.end_rare_path();
}

/// Counts too. Leaves in [`TAINT`] the bytes of the window whose blocks are to be judged.
fn change_taint(code: &mut Assembler, len: u32) {
    let [changed, counted] = [(); _].map(|()| code.label());
    count_unless_zero(code, field!(SITE, Site, secret_stores), TAINT);
    code.two(Code::Shl_rm64_CL, TAINT, CL);
    code.mov(RCX, RAX);
    code.and(RCX, field!(SHAPE, Shape, stored));
    count_unless_zero(code, field!(SITE, Site, secret_overwrites), RCX);
    code.xor(RCX, TAINT);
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
    code.and(RAX, field!(SHAPE, Shape, beside));
    code.or(TAINT, RAX);
    code.bind(counted);
}

/// See [`crate::memory::queue::Queue::announce`].
fn announce(code: &mut Assembler) {
    let [block, next_block] = [(); _].map(|()| code.label());
    let stored = SHAPE;
    code.mov(stored, field!(SHAPE, Shape, stored));
    code.and(ADDRESS, -(BLOCK as i32));
    code.bind(block);
    code.two(Code::Test_rm16_r16, DI, DI);
    code.jump_if(Zero, next_block);
    code.mov(field!(WRITE, Write, site), SITE);
    code.two(Code::Movzx_r32_rm16, ECX, R9W);
    describe_block(code, WRITE, ECX, true);
    code.bind(next_block);
    code.add(ADDRESS, BLOCK as i32);
    code.shift_left(stored, -(BLOCK as i32));
    code.shift_left(TAINT, -(BLOCK as i32));
    code.jump_if(NotZero, block);
    code.mov(thread_field!(judge.queue.next), WRITE);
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
