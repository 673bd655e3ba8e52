//! What a loop keeps in reserved registers from one iteration to the next, so that none waits for the last.
//! Neither is ever written back, so control may leave at any time.

use cfx_abi::thread::FIRST_RESERVED;
use cfx_x86::codes;
use cfx_x86::registers::{Gpr, RegisterSet, Vector};
use iced_x86::Code;

use crate::memory::MaskShare;
use crate::{Emitter, Generator};

pub(crate) const SEQUENCE: Vector = Vector(FIRST_RESERVED as u8);
pub(crate) const BACKUP: Vector = Vector(FIRST_RESERVED as u8 + 1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Kept {
    /// Whether each word of [`SEQUENCE`] is the last mask of a Weyl sequence. That starts at a fresh mask, and
    /// has a step of its own.
    pub sequence: bool,
    /// A register that the loop leaves alone, and of which [`BACKUP`] is a copy. It is borrowed without being parked.
    pub backup: Option<Gpr>,
}

impl Kept {
    pub(crate) fn registers(self) -> RegisterSet {
        let set = |register, is_kept| {
            if is_kept { RegisterSet::vector(register) } else { RegisterSet::NONE }
        };
        set(SEQUENCE, self.sequence) | set(BACKUP, self.backup.is_some())
    }

    /// Whether it holds all that `wanted` does.
    pub fn covers(self, wanted: Self) -> bool {
        (self.sequence || !wanted.sequence)
            && wanted.backup.is_none_or(|it| self.backup == Some(it))
    }
}

/// Keeps the flags.
pub fn keep(e: &mut Emitter, wanted: Kept) {
    debug_assert!(!wanted.registers().overlaps(e.resident));
    let kept = core::mem::replace(&mut e.kept, wanted);
    if wanted.sequence && !kept.sequence {
        debug_assert_eq!(e.generator, Generator::Weyl);
        MaskShare::alone(e).draw_in_vector(e, SEQUENCE);
        emit!(e, codes::vector_broadcast(16), SEQUENCE.xmm(), SEQUENCE.xmm());
    }
    if let Some(register) = wanted.backup.filter(|it| kept.backup != Some(*it)) {
        emit!(e, Code::VEX_Vmovq_xmm_rm64, BACKUP.xmm(), register.full());
    }
}

/// Leaves the next masks in [`SEQUENCE`].
pub(crate) fn draw(e: &mut Emitter) {
    let masks = SEQUENCE.xmm();
    emit!(e, codes::vector_add(16), masks, masks, thread!(block.generators.wide_step).data());
    emit!(e, codes::vector_or(16), masks, masks, thread!(block.tag_bits).data());
}
