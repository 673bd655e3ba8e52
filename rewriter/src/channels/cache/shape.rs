//! What a plan tells the translator.

use cfx_x86::registers::{Gpr, RegisterSet};

/// What one vector load reads.
pub const WINDOW: u32 = 32;

/// The elements that an access may touch: those at each multiple of `stride`, up to `last`, from `start`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scan {
    pub start: Start,
    pub last: u32,
    /// A power of two. It may be less than `size`.
    pub stride: u32,
    /// Of an element: a power of two, up to [`WINDOW`].
    pub size: u32,
}

/// A public address, in terms of the state before the instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Start {
    pub base: Base,
    /// With its scale.
    pub index: Option<(Gpr, u32)>,
    pub displacement: i32,
    pub is_thread_local: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Zero,
    /// Where the module is loaded.
    Module,
    Register(Gpr),
    /// The pointer that is stored at this offset from a register.
    Slot(Gpr, i32),
}

impl Scan {
    /// The bytes from `start` that hold elements. A store also rewrites the rest of their granules.
    pub fn length(&self) -> u32 {
        self.last + self.size
    }

    /// How many bytes a load reads. It skips those between elements that lie far apart.
    pub fn loaded(&self) -> u32 {
        self.last / (self.stride / WINDOW).max(1) + self.size
    }

    /// The registers that it needs, which the instruction itself may not.
    pub fn registers(&self) -> impl Iterator<Item = Gpr> + use<> {
        let base = match self.start.base {
            Base::Register(register) | Base::Slot(register, _) => Some(register),
            Base::Zero | Base::Module => None,
        };
        base.into_iter().chain(self.start.index.map(|(index, _)| index))
    }

    pub fn reads(&self) -> RegisterSet {
        self.registers().fold(RegisterSet::NONE, |set, it| set | RegisterSet::gpr(it))
    }
}

impl Start {
    pub fn at(register: Gpr) -> Self {
        Self::of(Base::Register(register))
    }

    pub fn of(base: Base) -> Self {
        Self { base, index: None, displacement: 0, is_thread_local: false }
    }
}
