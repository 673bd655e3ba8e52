//! Stores that rewrite granules of which they cover only a part, or of which only a part is secret. The
//! other bytes keep their values and their tags. All of these destroy the flags.
//!
//! Bytes are moved by rotations and shifts alone, which `verify` follows exactly.

use cfx_abi::tags::{GRANULE, TAG_BITS};
use cfx_x86::codes;
use cfx_x86::registers::{Gpr, Vector};
use iced_x86::{Code, ConditionCode, Register};

use super::{MaskShare, Store, claims, load};
use crate::tags::Tag;
use crate::{Address, Emitter};

/// Destroys `mask`.
pub fn store_under(e: &mut Emitter, granule: Address, value: Gpr, mask: Gpr) {
    emit!(e, Code::Mov_rm64_r64, granule.mask(), mask.full());
    emit!(e, Code::Xor_r64_rm64, mask.full(), value.full());
    emit!(e, Code::Mov_rm64_r64, granule.data(), mask.full());
}

/// Makes a mask of the tag bits of a granule's public bytes: zero if those are all, and else the one that
/// was drawn, less those bits.
fn mask_from_public_bytes(e: &mut Emitter, bits: Gpr) {
    emit!(e, Code::Xor_r64_rm64, bits.full(), thread!(block.tag_bits).data());
    mask_from_tags(e, bits);
}

/// The same from the tags of its secret bytes, with the zero flag set if there are none.
fn mask_from_tags(e: &mut Emitter, tags: Gpr) {
    let is_public = e.assembler.skip(Some(ConditionCode::e));
    emit!(e, Code::Xor_r64_rm64, tags.full(), thread!(block.tag_bits).data());
    emit!(e, Code::Xor_r64_rm64, tags.full(), MaskShare::alone(e).address().data());
    e.assembler.land(is_public);
}

/// Stores a value that lies within one granule. Takes registers until the scope ends.
pub fn merge(e: &mut Emitter, store: Store, value: Gpr) {
    if let Some(position) = store.address.position_in_granule() {
        let (mask, merged) = (e.borrow_gpr(), e.borrow_gpr());
        MaskShare::alone(e).into_gpr(e, mask);
        let granule = Store { address: store.address.minus(position), ..store };
        return merge_at(e, granule, Some(8 * position), [value, mask, merged]);
    }
    let start = e.borrow_gpr();
    store.address.for_neighbours(e, start);
    let [shift, mask, merged] = [(); 3].map(|()| e.borrow_gpr());
    MaskShare::alone(e).into_gpr(e, mask);
    emit!(
        e,
        Code::Lea_r32_m,
        shift.sized(4),
        Address::new(Register::None, start.full(), 8, 0).data()
    );
    emit!(e, Code::And_rm64_imm8, start.full(), -(GRANULE as i32));
    e.swapped(shift, Gpr::RCX, |e, now| {
        let granule = Store { address: Address::at(now(start)), ..store };
        merge_at(e, granule, None, [value, mask, merged].map(now));
    });
}

/// The value goes `shift` bits into the granule, or as many as `cl` says. `mask` has just been drawn.
fn merge_at(
    e: &mut Emitter,
    granule: Store,
    shift: Option<usize>,
    [value, mask, merged]: [Gpr; 3],
) {
    let Store { address, size, tag, .. } = granule;
    let rotate = |e: &mut Emitter, register: Gpr, is_left: bool, more: usize| {
        let (by_cl, by_constant) = match is_left {
            true => (Code::Rol_rm64_CL, Code::Rol_rm64_imm8),
            false => (Code::Ror_rm64_CL, Code::Ror_rm64_imm8),
        };
        let constant = (shift.unwrap_or(0) + more) % 64;
        if constant != 0 {
            emit!(e, by_constant, register.full(), constant as i32);
        }
        if shift.is_none() {
            emit!(e, by_cl, register.full(), Register::CL);
        }
    };
    claims::for_writing(e, address, GRANULE);
    if !e.known.is_all_secret {
        // `mask` gets the tag bits of the bytes that will be public.
        let own = TAG_BITS >> (64 - 8 * size);
        emit!(
            e,
            Code::Mov_r64_imm64,
            merged.full(),
            (TAG_BITS - own).rotate_left(shift.unwrap_or(0) as u32)
        );
        if shift.is_none() {
            rotate(e, merged, true, 0);
        }
        emit!(e, Code::Mov_r64_rm64, mask.full(), address.mask());
        emit!(e, Code::VEX_Andn_r64_r64_rm64, mask.full(), mask.full(), merged.full());
        match tag {
            Tag::Secret => {}
            Tag::Public => emit!(e, Code::Mov_r32_imm32, merged.sized(4), own as u32),
            Tag::In(tags) => {
                emit!(e, Code::Movzx_r32_rm8, merged.sized(4), tags.data());
                emit!(e, Code::Not_rm32, merged.sized(4));
                emit!(
                    e,
                    Code::VEX_Pdep_r32_r32_rm32,
                    merged.sized(4),
                    merged.sized(4),
                    thread!(block.tag_bits).data()
                );
                emit!(e, Code::And_rm32_imm32, merged.sized(4), own as u32);
            }
        }
        if let Tag::Secret = tag {
            emit!(e, Code::Xor_r64_rm64, mask.full(), MaskShare::alone(e).address().data());
        } else {
            rotate(e, merged, true, 0);
            emit!(e, Code::Or_r64_rm64, mask.full(), merged.full());
            mask_from_public_bytes(e, mask);
        }
    }
    load::gpr(e, merged, address, GRANULE);
    rotate(e, merged, false, 0);
    if size == 4 {
        emit!(e, Code::Shrd_rm64_r64_imm8, merged.full(), value.full(), 32);
    } else {
        emit!(e, codes::mov(size), merged.sized(size), value.sized(size));
    }
    rotate(e, merged, true, if size == 4 { 32 } else { 0 });
    store_under(e, address, merged, mask);
}

/// Stores a value that straddles two granules. Destroys it, and tags that are no constant.
pub(super) fn merge_bytewise(e: &mut Emitter, store: Store, value: Gpr) {
    for offset in 0..store.size {
        e.scoped(|e| {
            merge(e, Store { address: store.address.plus(offset), size: 1, ..store }, value)
        });
        emit!(e, Code::Shr_rm64_imm8, value.full(), 8);
        if let Tag::In(tags) = store.tag {
            emit!(e, Code::Sar_rm32_imm8, tags.data(), 1);
        }
    }
}

/// Leaves the granule at `offset` of `value` in a register. Those of the high half destroy the low one.
fn granule_of(e: &mut Emitter, into: Gpr, value: Vector, offset: usize) {
    if offset == 16 {
        emit!(e, Code::VEX_Vextracti128_xmmm128_ymm_imm8, value.xmm(), value.ymm(), 1);
    }
    emit!(e, codes::extract(GRANULE), into.full(), value.xmm(), (offset / GRANULE % 2) as i32);
}

/// A bit for each byte of the store.
fn tags_into(e: &mut Emitter, into: Gpr, Store { size, tag, .. }: Store) {
    match tag {
        Tag::In(tags) => {
            emit!(e, codes::mov_zero_extended(size / GRANULE), into.sized(4), tags.data())
        }
        Tag::Secret => emit!(e, Code::Mov_r32_imm32, into.sized(4), u32::MAX >> (32 - size)),
        Tag::Public => emit!(e, Code::Mov_r32_imm32, into.sized(4), 0),
    }
}

/// Stores one granule with the lowest of `tags`, and shifts those out. Destroys `mask`.
fn put(e: &mut Emitter, granule: Address, [value, tags, mask]: [Gpr; 3]) {
    emit!(e, Code::VEX_Pdep_r64_r64_rm64, mask.full(), tags.full(), thread!(block.tag_bits).data());
    emit!(e, Code::Shr_rm64_imm8, tags.full(), GRANULE as i32);
    emit!(e, Code::Test_rm64_r64, mask.full(), mask.full());
    mask_from_tags(e, mask);
    store_under(e, granule, value, mask);
}

/// Stores one granule with the tags in the byte at `tags`. Takes a register until the scope ends.
pub(super) fn store_granule(e: &mut Emitter, granule: Address, value: Gpr, tags: Address) {
    let mask = e.borrow_gpr();
    MaskShare::alone(e).into_gpr(e, mask);
    emit!(e, Code::Movzx_r32_rm8, mask.sized(4), tags.data());
    emit!(e, Code::VEX_Pdep_r64_r64_rm64, mask.full(), mask.full(), thread!(block.tag_bits).data());
    emit!(e, Code::Test_rm64_r64, mask.full(), mask.full());
    mask_from_tags(e, mask);
    store_under(e, granule, value, mask);
}

/// Stores whole granules at the address of one, each with its own tags. Destroys `value`.
pub(super) fn store_aligned(e: &mut Emitter, store: Store, value: Vector) {
    let [next, tags, mask] = [(); 3].map(|()| e.borrow_gpr());
    MaskShare::alone(e).into_gpr(e, mask);
    tags_into(e, tags, store);
    for offset in (0..store.size).step_by(GRANULE) {
        granule_of(e, next, value, offset);
        put(e, store.address.plus(offset), [next, tags, mask]);
    }
}

/// The same at an address in RCX that is not that of a granule. Destroys RCX too.
pub(super) fn store_shifted(e: &mut Emitter, store: Store, value: Vector) {
    let [start, tags, mut carried, mut next, merged] = [(); 5].map(|()| e.borrow_gpr());
    let (first, size, rcx) = (Address::at(start), store.size, Register::RCX);
    let (tag_bits, edge) = (thread!(block.tag_bits).data(), next.full());
    MaskShare::alone(e).into_gpr(e, merged);
    emit!(e, Code::Mov_r64_rm64, start.full(), rcx);
    emit!(e, Code::And_rm64_imm8, start.full(), -(GRANULE as i32));
    emit!(e, Code::And_rm32_imm8, Register::ECX, GRANULE as i32 - 1);
    claims::for_writing(e, first, GRANULE);
    claims::for_writing(e, first.plus(size), GRANULE);

    // From the top: the tags of the bytes after the value, its own, and those of the bytes before it.
    emit!(e, Code::Mov_r64_rm64, tags.full(), first.plus(size).mask());
    emit!(e, Code::VEX_Pext_r64_r64_rm64, tags.full(), tags.full(), tag_bits);
    emit!(e, Code::VEX_Shrx_r64_rm64_r64, tags.full(), tags.full(), rcx);
    emit!(e, Code::Shl_rm64_imm8, tags.full(), size as i32);
    tags_into(e, next, store);
    emit!(e, Code::Or_r64_rm64, tags.full(), edge);
    emit!(e, Code::VEX_Shlx_r64_rm64_r64, tags.full(), tags.full(), rcx);
    emit!(e, Code::Mov_r64_rm64, edge, first.mask());
    emit!(e, Code::VEX_Pext_r64_r64_rm64, edge, edge, tag_bits);
    emit!(e, Code::VEX_Bzhi_r64_rm64_r64, edge, edge, rcx);
    emit!(e, Code::Or_r64_rm64, tags.full(), edge);

    emit!(e, Code::Shl_rm32_imm8, Register::ECX, 3);
    load::gpr(e, carried, first, GRANULE);
    emit!(e, Code::Ror_rm64_CL, carried.full(), Register::CL);
    for offset in (0..size).step_by(GRANULE) {
        granule_of(e, next, value, offset);
        emit!(e, Code::Mov_r64_rm64, merged.full(), next.full());
        emit!(e, Code::Shld_rm64_r64_CL, merged.full(), carried.full(), Register::CL);
        put(e, first.plus(offset), [merged, tags, carried]);
        core::mem::swap(&mut carried, &mut next);
    }
    load::gpr(e, merged, first.plus(size), GRANULE);
    emit!(e, Code::VEX_Shrx_r64_rm64_r64, merged.full(), merged.full(), rcx);
    emit!(e, Code::Shld_rm64_r64_CL, merged.full(), carried.full(), Register::CL);
    put(e, first.plus(size), [merged, tags, carried]);
}
