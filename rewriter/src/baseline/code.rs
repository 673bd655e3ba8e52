//! Emitted code, in pieces that each stand for one instruction.

use cfx_abi::module::Origin;
use cfx_emit::tags::Knowledge;
use cfx_emit::{Emitter, Generator};
use cfx_formats::settings::{MaskGenerator, Masking};
use cfx_x86::assembler::{Position, Section};

pub struct Code {
    pub emitter: Emitter,
    /// In the hot section and in the cold one: where each piece starts, the address of its instruction, and
    /// whether it starts at a boundary.
    pieces: [Vec<(u32, u32, bool)>; 2],
}

impl Code {
    pub fn new(masking: &Masking) -> Self {
        let generator = match masking.masks {
            MaskGenerator::Weyl => Generator::Weyl,
            MaskGenerator::Aes => Generator::Aes,
            MaskGenerator::Xorshift => Generator::Xorshift,
            MaskGenerator::Rdrand => Generator::Rdrand,
        };
        let emitter = Emitter::new(generator, Knowledge::nothing(masking.mask_everything));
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
        for Position { section, offset } in self.emitter.assembler.added_since(start) {
            let is_boundary = is_boundary && section == Section::Hot;
            self.pieces[section as usize].push((offset, address as u32, is_boundary));
        }
        result
    }

    pub fn hot_pieces(&self) -> usize {
        self.pieces[Section::Hot as usize].len()
    }

    /// Sorted, for code that is placed at `base`.
    pub fn origins(&self, base: u64) -> impl Iterator<Item = Origin> {
        let assembler = &self.emitter.assembler;
        let routines: &[_] = if assembler.length(Section::Shared) > 0 {
            &[(0, Origin::ROUTINE, false)]
        } else {
            &[]
        };
        let sections = [
            (Section::Hot, &self.pieces[0][..]),
            (Section::Cold, &self.pieces[1]),
            (Section::Shared, routines),
        ];
        sections.into_iter().flat_map(move |(section, pieces)| {
            pieces.iter().map(move |&(offset, original, is_boundary)| Origin {
                translated: assembler.address_of(Position { section, offset }, base) as u32,
                original,
                is_boundary,
            })
        })
    }
}
