//! Accesses to masks that only ask for the right to a page.
//!
//! While threads run in parallel, any access to a mask may fault and wait, and others then change the memory.
//! After that no page is taken away until the next boundary. So a translation is right if it relies on nothing
//! that it read before its last fault: it reaches a mask before its data, and *claims* all other pages that it
//! needs, for writing if it will rewrite what it reads, before it looks at any.

use cfx_x86::assembler::Target;
use cfx_x86::codes;
use iced_x86::Code;

use crate::guards::{Probe, jump_if_any};
use crate::{Address, Emitter};

/// Keeps live flags.
pub fn for_reading(e: &mut Emitter, address: Address, size: usize) {
    if !is_one_access(size) {
        for_reading(e, address, 1);
        for_reading(e, address.plus(size.saturating_sub(1)), 1);
    } else if size <= 8 && !e.pool.flags_live {
        emit!(e, codes::cmp_immediate(size), address.mask(), 0);
    } else {
        e.scoped(|e| {
            let unused = e.borrow_vector().sized(size);
            emit!(e, codes::vector_load(size), unused, address.mask());
        });
    }
}

/// Whether one instruction reads the mask of so many bytes.
pub fn is_one_access(size: usize) -> bool {
    size.is_power_of_two() && size <= 64
}

/// For at most eight bytes. Destroys the flags.
pub fn for_writing(e: &mut Emitter, address: Address, size: usize) {
    let code = if size == 8 { Code::Or_rm64_imm8 } else { codes::or_immediate(size) };
    emit!(e, code, address.mask(), 0);
}

/// The same for any operand, going to `refused` if its masks cannot be written. Keeps live flags.
pub fn try_for_writing(e: &mut Emitter, address: Address, size: usize, refused: Target) {
    let on_fault = thread!(staging.on_fault);
    let [tried, is_claimed, done] = [(); 3].map(|()| e.assembler.label());
    // Code that catches faults already gives up at such memory.
    jump_if_any(e, &[Probe::whole(on_fault, 8)], Target::Label(done));
    e.scoped(|e| {
        e.borrow_flags();
        let scratch = e.borrow_gpr();
        e.assembler.load_address(scratch.0, Target::Label(tried));
        emit!(e, Code::Mov_rm64_r64, on_fault.data(), scratch.full());
        for_writing(e, address, 1);
        if size > 1 {
            for_writing(e, address.plus(size - 1), 1);
        }
        e.assembler.bind(tried);
    });
    // The runtime clears it at a fault.
    jump_if_any(e, &[Probe::whole(on_fault, 8)], Target::Label(is_claimed));
    e.assembler.jump(refused);
    e.assembler.bind(is_claimed);
    emit!(e, Code::Mov_rm64_imm32, on_fault.data(), 0);
    e.assembler.bind(done);
}
