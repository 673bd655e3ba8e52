//! Emitted code, in pieces that each stand for one instruction.

use cfx_abi::module::Origin;
use cfx_emit::tags::Knowledge;
use cfx_emit::{Emitter, Generator};
use cfx_formats::settings::{MaskGenerator, Masking};
use cfx_x86::assembler::{PARTS, Position, Section};

use crate::facts::Facts;

pub struct Code {
    pub emitter: Emitter,
    /// In each part of the code: where each piece starts, the address of its instruction, and
    /// whether it starts at a boundary.
    pieces: [Vec<(u32, u32, bool)>; PARTS.len()],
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
        Self { emitter, pieces: Default::default() }
    }

    /// Emits `body` for the instruction at `address`. At a boundary, the live registers and all values in
    /// memory are as they are before that instruction.
    pub fn piece<T>(
        &mut self,
        address: u64,
        is_boundary: bool,
        body: impl FnOnce(&mut Emitter) -> T,
    ) -> T {
        let start = self.emitter.assembler.checkpoint();
        let result = body(&mut self.emitter);
        debug_assert!(!self.emitter.assembler.failed, "at {address:#x}");
        for start in self.emitter.assembler.added_since(start) {
            let is_boundary = is_boundary && start.section() == Section::Hot;
            self.pieces[usize::from(start.part)].push((start.offset, address as u32, is_boundary));
        }
        result
    }

    pub fn hot_pieces(&self) -> usize {
        let parts = self.pieces.iter().zip(PARTS);
        parts.filter(|(_, part)| part.0 == Section::Hot).map(|(pieces, _)| pieces.len()).sum()
    }

    /// Sorted, for code that is placed at `base`.
    pub fn origins(&self, base: u64) -> impl Iterator<Item = Origin> {
        let assembler = &self.emitter.assembler;
        let routines = assembler.end_of(Section::Shared);
        let pieces = self.pieces.iter().zip(0..).flat_map(|(pieces, part)| {
            pieces.iter().map(move |&(offset, original, is_boundary)| {
                (Position { part, offset }, original, is_boundary)
            })
        });
        let routines = (routines.offset > 0).then_some((
            Position { offset: 0, ..routines },
            Origin::ROUTINE,
            false,
        ));
        pieces.chain(routines).map(move |(start, original, is_boundary)| Origin {
            translated: assembler.address_of(start, base) as u32,
            original,
            is_boundary,
        })
    }
}
