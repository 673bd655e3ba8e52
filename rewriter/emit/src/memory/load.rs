//! Loads that unmask. The mask is read first, unless its page has been [claimed](super::claims).

use cfx_x86::codes;
use cfx_x86::registers::{Gpr, Vector};
use iced_x86::Code;

use crate::{Address, Emitter};

/// Zero-extends the value at `address` into `destination`, which the address may use.
pub fn gpr(e: &mut Emitter, destination: Gpr, address: Address, size: usize) {
    let (load, whole) = (codes::mov_zero_extended(size), destination.widened(size));
    e.scoped(|e| {
        if e.pool.flags_live || address.uses(destination) && e.pool.dead_gpr().is_none() {
            let value = e.borrow_vector();
            vector(e, value, address, size);
            from_vector(e, destination, value, size);
        } else if address.uses(destination) {
            let mask = e.borrow_gpr();
            emit!(e, load, mask.widened(size), address.mask());
            emit!(e, load, whole, address.data());
            emit!(e, codes::xor(size.max(4)), whole, mask.widened(size));
        } else {
            let (first, second) = match e.pool.is_operand_claimed {
                // A fault then finds the destination as it was.
                true => (address.data(), address.mask()),
                false => (address.mask(), address.data()),
            };
            emit!(e, load, whole, first);
            emit!(e, codes::xor(size), destination.sized(size), second);
        }
    });
}

/// Zero-extends the low `size` bytes of `value`.
pub fn from_vector(e: &mut Emitter, destination: Gpr, value: Vector, size: usize) {
    let whole = destination.widened(size);
    match size {
        8 => emit!(e, Code::VEX_Vmovq_rm64_xmm, whole, value.xmm()),
        4 => emit!(e, Code::VEX_Vmovd_rm32_xmm, whole, value.xmm()),
        _ => emit!(e, codes::extract(size), whole, value.xmm(), 0),
    }
}

/// With a size below 16, the rest of the register's low half is arbitrary.
pub fn vector(e: &mut Emitter, destination: Vector, address: Address, size: usize) {
    let (register, load) = (destination.sized(size), codes::vector_load(size));
    let xor = codes::vector_xor(size);
    match e.pool.dead_vector() {
        _ if size >= 16 => {
            emit!(e, load, register, address.mask());
            emit!(e, xor, register, register, address.data());
        }
        Some(mask) => {
            emit!(e, load, mask.xmm(), address.mask());
            emit!(e, load, register, address.data());
            emit!(e, xor, register, register, mask.xmm());
        }
        // All of the shadow is mapped, so it can be read past a short operand, once that is claimed.
        None => {
            emit!(e, codes::vector_load(16), register, address.mask());
            emit!(e, load, register, address.data());
            emit!(e, xor, register, register, address.mask());
        }
    }
}
