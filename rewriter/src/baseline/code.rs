//! Emitted code, in pieces that each stand for one instruction.

use std::collections::HashMap;

use cfx_abi::module::Origin;
use cfx_abi::tags::Correction;
use cfx_emit::tags::{Knowledge, Slots, correction};
use cfx_emit::{Emitter, Generator};
use cfx_formats::settings::{MaskGenerator, Masking};
use cfx_x86::assembler::{PARTS, Position, Section};
use cfx_x86::registers::RegisterSet;

use crate::facts::Facts;

pub struct Code {
    pub emitter: Emitter,
    /// In each part of the code.
    pieces: [Vec<Piece>; PARTS.len()],
    pub corrections: Corrections,
}

#[derive(Clone, Copy)]
struct Piece {
    offset: u32,
    original: u32,
    /// The number of its correction, if it starts at a boundary.
    boundary: Option<u16>,
}

/// A place where the live registers and all values in memory are as they are before an instruction.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Boundary {
    pub known: Knowledge,
    /// The registers whose tags are right.
    pub tags_needed: RegisterSet,
}

/// The first makes all secret, and stands in for those that no number is left for.
#[derive(Default)]
pub struct Corrections {
    pub all: Vec<Correction>,
    numbers: HashMap<Boundary, u16>,
}

impl Corrections {
    fn number(&mut self, boundary: Boundary) -> u16 {
        self.all.resize(self.all.len().max(1), Correction::default());
        let known = Knowledge { unstored: Slots::NONE, ..boundary.known };
        *self.numbers.entry(Boundary { known, ..boundary }).or_insert_with(|| {
            let number = u16::try_from(self.all.len()).ok();
            self.all.extend(number.map(|_| correction(known, Slots::live(boundary.tags_needed))));
            number.unwrap_or(0)
        })
    }
}

impl Code {
    pub fn new(facts: &Facts<'_, '_>, masking: &Masking) -> Self {
        let generator = match masking.masks {
            MaskGenerator::Weyl => Generator::Weyl,
            MaskGenerator::Aes => Generator::Aes,
            MaskGenerator::Xorshift => Generator::Xorshift,
            MaskGenerator::Rdrand => Generator::Rdrand,
        };
        let mut emitter = Emitter::new(generator, Knowledge::nothing(masking.mask_everything));
        emitter.has_avx512 = facts.has_avx512;
        Self { emitter, pieces: Default::default(), corrections: Corrections::default() }
    }

    /// Emits `body` for the instruction at `address`.
    pub fn piece<T>(
        &mut self,
        address: u64,
        boundary: Option<Boundary>,
        body: impl FnOnce(&mut Emitter) -> T,
    ) -> T {
        let start = self.emitter.assembler.checkpoint();
        let result = body(&mut self.emitter);
        debug_assert!(!self.emitter.assembler.failed, "at {address:#x}");
        for start in self.emitter.assembler.added_since(start) {
            let boundary = boundary.filter(|_| start.section() == Section::Hot);
            let boundary = boundary.map(|it| self.corrections.number(it));
            let piece = Piece { offset: start.offset, original: address as u32, boundary };
            self.pieces[usize::from(start.part)].push(piece);
        }
        result
    }

    pub fn hot_pieces(&self) -> usize {
        let parts = self.pieces.iter().zip(PARTS);
        parts.filter(|(_, part)| part.0 == Section::Hot).map(|(pieces, _)| pieces.len()).sum()
    }

    /// Sorted, for code that is placed at `base`. Each has the number of its correction.
    pub fn origins(&self, base: u64) -> impl Iterator<Item = (Origin, u16)> {
        let assembler = &self.emitter.assembler;
        let routines = assembler.end_of(Section::Shared);
        let pieces = self.pieces.iter().zip(0..);
        let pieces =
            pieces.flat_map(|(pieces, part)| pieces.iter().map(move |piece| (part, *piece)));
        let routine = Piece { offset: 0, original: Origin::ROUTINE, boundary: None };
        let all = pieces.chain((routines.offset > 0).then_some((routines.part, routine)));
        all.map(move |(part, Piece { offset, original, boundary })| {
            let translated = assembler.address_of(Position { part, offset }, base) as u32;
            (
                Origin { translated, original, is_boundary: boundary.is_some() },
                boundary.unwrap_or(0),
            )
        })
    }
}
