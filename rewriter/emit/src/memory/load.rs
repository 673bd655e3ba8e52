//! Loads that unmask.

use cfx_x86::codes;
use cfx_x86::registers::{Gpr, Vector};
use iced_x86::Code;

use crate::{Address, Emitter};

/// Zero-extends the value at `address` into `destination`, which the address may use. The data is read
/// before the destination changes, so a fault finds that as it was.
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
            emit!(e, load, whole, address.data());
            emit!(e, codes::xor(size), destination.sized(size), address.mask());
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
    let register = destination.sized(size);
    emit!(e, codes::vector_load(size), register, address.data());
    match e.pool.dead_vector().filter(|_| size < 16) {
        Some(mask) => {
            emit!(e, codes::vector_load(size), mask.xmm(), address.mask());
            emit!(e, codes::vector_xor(size), register, register, mask.xmm());
        }
        // All of the shadow is readable, so reading past a short operand is only slower.
        None => emit!(e, codes::vector_xor(size), register, register, address.mask()),
    }
}
