//! Guarded loads of thread-local variables, such as the stack's canary. The guard and the load share one copy of
//! the program's thread pointer.

use cfx_x86::classes::tests_distant_bit;
use cfx_x86::forms::high_byte_operand;
use cfx_x86::registers::{Gpr, RegisterSet};
use iced_x86::{Code, Register};

use crate::guards::{Probe, jump_if_any};
use crate::tags::{Secrecy, Slot};
use crate::{Emitter, Expect, Site, address};

/// Whether it is one that, past its guard, leaves no tag to compute.
pub(super) fn is_public_load(e: &Emitter, site: &Site<'_>) -> bool {
    let Site { instruction, flow, effects, .. } = site;
    instruction.segment_prefix() == Register::FS
        && flow.loads
        && e.known.expectation(flow, site.expect) == Expect::NoMask
        && e.known.secrecy((flow.inputs() | flow.address) - Slot::OPERAND) == Secrecy::Public
        && flow.outputs.iter().all(|output| output.lanes.is_whole())
        && !(effects.reads | effects.changes).overlaps(RegisterSet::VECTORS)
        && !(effects.stores || site.may_be_caught || tests_distant_bit(instruction))
        && high_byte_operand(instruction).is_none()
}

pub(super) fn translate(e: &mut Emitter, site: &Site<'_>) {
    let (instruction, exit) = (site.instruction, site.exit.expect("a guard needs an exit"));
    e.scoped(|e| {
        // At a fixed offset it cannot fault, so its destination may hold the pointer meanwhile.
        if instruction.code() == Code::Mov_r64_rm64
            && site.flow.address.is_empty()
            && !site.effects.reads.overlaps(RegisterSet::GPRS)
        {
            let destination =
                Gpr::containing(instruction.op0_register()).filter(|it| *it != Gpr::RSP);
            destination.inspect(|register| e.pool.give_back(*register));
        }
        let address = address::of_operand(e, instruction);
        let exit = e.way_out(exit);
        jump_if_any(e, &Probe::of_mask(address, instruction.memory_size().size()), exit);
        site.execute(e, address.put_into(instruction));
    });
    e.known.step(site.flow, site.expect);
}
