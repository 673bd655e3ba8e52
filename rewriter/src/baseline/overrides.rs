//! Where closing a channel takes the place of an ordinary translation.

use cfx_emit::tags::Slots;
use cfx_emit::{Emitter, Site, instructions};
use cfx_x86::registers::RegisterSet;

use crate::program::Index;

/// What becomes of a secret branch.
#[derive(Clone, Copy)]
pub enum Replacement {
    /// Both ways are computed in registers, which makes some of those secret, and go on at `join`.
    Choice { join: Index, secret: Slots },
    /// Control leaves for good, with all tags stored and the reserved registers at home.
    Run,
}

/// The defaults override nothing.
pub trait Overrides {
    /// For an instruction that [`Self::translate`] treats specially, the registers which that reads too. It
    /// takes what it loads and stores for secret.
    fn special(&self, _index: Index) -> Option<RegisterSet> {
        None
    }

    fn translate(&self, e: &mut Emitter, _index: Index, site: &Site<'_>) -> bool {
        instructions::translate(e, site)
    }

    fn replacement(&self, _index: Index) -> Option<Replacement> {
        None
    }

    /// Emits the [`Self::replacement`].
    fn replace(&self, _e: &mut Emitter, _index: Index) {}

    /// Comes just before the place that the branch table may lead to.
    fn mark_entry(&self, _e: &mut Emitter, _index: Index) {}

    /// Comes where other code enters optimized code. It keeps all registers and flags, as the next does.
    fn enter_optimized(&self, _e: &mut Emitter, _index: Index) {}

    /// Comes before each instruction of optimized code.
    fn before_optimized(&self, _e: &mut Emitter, _index: Index) {}

    /// Whether that emits anything, so that the instruction must not be moved.
    fn is_pinned(&self, _index: Index) -> bool {
        false
    }
}
