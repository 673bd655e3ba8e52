//! Encodes instructions into three sections: the usual paths, the rare ones, and shared routines. The
//! first two are each divided into zones, by how often their code runs.

use alloc::vec::Vec;

use iced_x86::{ConditionCode, Encoder, IcedError, Instruction};

pub const JRCXZ: u8 = 0xe3;
pub const BREAKPOINT: u8 = 0xcc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    Hot,
    Cold,
    /// Outlives a rewind.
    Shared,
}

/// Code that runs often is kept together, since caches and the TLB hold only so much of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Likely,
    /// What stands in for that when a guard fails.
    Fallback,
    Unlikely,
}

/// The parts of the code, in the order in which they are placed.
pub const PARTS: [(Section, Zone); 7] = [
    (Section::Hot, Zone::Likely),
    (Section::Hot, Zone::Fallback),
    (Section::Hot, Zone::Unlikely),
    (Section::Cold, Zone::Likely),
    (Section::Cold, Zone::Fallback),
    (Section::Cold, Zone::Unlikely),
    (Section::Shared, Zone::Likely),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(u32);

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Label(Label),
    /// The fastest translation of the instruction at this address.
    Translation(u64),
    /// Its per-instruction translation, which assumes nothing.
    Baseline(u64),
    /// So many bytes after a label.
    Beside(Label, i32),
    /// This very address.
    Address(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Position {
    /// One of the [`PARTS`].
    pub part: u8,
    pub offset: u32,
}

impl Position {
    pub fn section(self) -> Section {
        PARTS[usize::from(self.part)].0
    }
}

/// A 32-bit field that holds the distance from the end of its instruction to `target`.
struct Reference {
    field: Position,
    /// From the field's start to the instruction's end.
    tail: u8,
    target: Target,
}

/// A state to go back to when an instruction turns out to have no translation.
#[derive(Clone, Copy)]
pub struct Checkpoint {
    ends: [Position; 2],
    references: usize,
}

/// The end of a short jump that has no target yet.
#[must_use]
pub struct Skip(Position);

pub struct Assembler {
    parts: [Vec<u8>; PARTS.len()],
    pub section: Section,
    /// Must not change between a [`Checkpoint`] and its use.
    pub zone: Zone,
    labels: Vec<Option<Position>>,
    references: Vec<Reference>,
    encoder: Encoder,
    buffer: Vec<u8>,
    /// Set by an instruction that cannot be encoded, until the next [`Self::rewind`].
    pub failed: bool,
}

impl Default for Assembler {
    fn default() -> Self {
        Self {
            parts: Default::default(),
            section: Section::Hot,
            zone: Zone::Likely,
            labels: Vec::new(),
            references: Vec::new(),
            encoder: Encoder::new(64),
            buffer: Vec::new(),
            failed: false,
        }
    }
}

impl Assembler {
    /// In the present zone.
    pub fn end_of(&self, section: Section) -> Position {
        let zone = if section == Section::Shared { Zone::Likely } else { self.zone };
        let part = 3 * section as usize + zone as usize;
        debug_assert_eq!(PARTS[part], (section, zone));
        Position { part: part as u8, offset: self.parts[part].len() as u32 }
    }

    pub fn position(&self) -> Position {
        self.end_of(self.section)
    }

    fn part_of(&mut self, position: Position) -> &mut Vec<u8> {
        &mut self.parts[usize::from(position.part)]
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            ends: [Section::Hot, Section::Cold].map(|section| self.end_of(section)),
            references: self.references.len(),
        }
    }

    /// Where the code starts that each section has got since the checkpoint.
    pub fn added_since(&self, checkpoint: Checkpoint) -> impl Iterator<Item = Position> {
        checkpoint.ends.into_iter().filter(|end| self.end_of(end.section()).offset > end.offset)
    }

    pub fn rewind(&mut self, checkpoint: Checkpoint) {
        for end in checkpoint.ends {
            self.part_of(end).truncate(end.offset as usize);
        }
        let later = self.references.split_off(checkpoint.references);
        self.references
            .extend(later.into_iter().filter(|it| it.field.section() == Section::Shared));
        self.failed = false;
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() as u32 - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0 as usize] = Some(self.position());
    }

    pub fn here(&mut self) -> Label {
        let label = self.label();
        self.bind(label);
        label
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.part_of(self.position()).extend_from_slice(bytes);
    }

    /// An operand relative to RIP keeps the address that it names.
    pub fn emit(&mut self, instruction: Result<Instruction, IcedError>) {
        let Ok(instruction) = instruction else {
            self.failed = true;
            return;
        };
        let relative =
            instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address());
        self.buffer.clear();
        self.encoder.set_buffer(core::mem::take(&mut self.buffer));
        self.failed |= self.encoder.encode(&instruction, relative.unwrap_or(0)).is_err();
        self.buffer = self.encoder.take_buffer();
        let part = usize::from(self.position().part);
        self.parts[part].extend_from_slice(&self.buffer);
        if let Some(address) = relative.filter(|_| !self.failed) {
            let field = self.encoder.get_constant_offsets().displacement_offset();
            self.refer((self.buffer.len() - field) as u8, Target::Address(address));
        }
    }

    /// Makes the field that starts `tail` bytes back refer to `target`.
    fn refer(&mut self, tail: u8, target: Target) {
        let end = self.position();
        let field = Position { offset: end.offset - u32::from(tail), ..end };
        self.references.push(Reference { field, tail, target });
    }

    /// An instruction that ends with a 32-bit distance.
    pub fn relative(&mut self, opcode: &[u8], target: Target) {
        self.bytes(opcode);
        self.bytes(&[0; 4]);
        self.refer(4, target);
    }

    pub fn jump(&mut self, target: Target) {
        self.relative(&[0xe9], target);
    }

    pub fn call(&mut self, target: Target) {
        self.relative(&[0xe8], target);
    }

    /// To the address in the word at `target`.
    pub fn jump_through(&mut self, target: Target) {
        self.relative(&[0xff, 0x25], target);
    }

    pub fn jump_if(&mut self, condition: ConditionCode, target: Target) {
        // iced lists the conditions in the processor's order, after `None`.
        self.relative(&[0x0f, 0x80 + (condition as u8 - 1)], target);
    }

    /// Starts a jump forward by less than 128 bytes, within this section. Without a condition it is always
    /// taken.
    pub fn skip(&mut self, condition: Option<ConditionCode>) -> Skip {
        self.skip_by(condition.map_or(0xeb, |condition| 0x70 + (condition as u8 - 1)))
    }

    /// The same with any opcode of one byte.
    pub fn skip_by(&mut self, opcode: u8) -> Skip {
        self.bytes(&[opcode, 0]);
        Skip(self.position())
    }

    pub fn land(&mut self, Skip(from): Skip) {
        assert_eq!(from.part, self.position().part);
        let distance = i8::try_from(self.position().offset - from.offset);
        self.failed |= distance.is_err();
        self.part_of(from)[from.offset as usize - 1] = distance.unwrap_or(0) as u8;
    }

    /// For `jrcxz` and `loop`, which reach only 127 bytes.
    pub fn short_branch(&mut self, opcode: &[u8], target: Target) {
        let (to_long_jump, skip_long_jump) = ([2], [0xeb, 5]);
        self.bytes(opcode);
        self.bytes(&to_long_jump);
        self.bytes(&skip_long_jump);
        self.jump(target);
    }

    /// `lea register, [target]` for the general register with this number.
    pub fn load_address(&mut self, number: u8, target: Target) {
        self.relative(&[0x48 | (number >> 3) << 2, 0x8d, (number & 7) << 3 | 5], target);
    }

    pub fn address_of(&self, position: Position, base: u64) -> u64 {
        let skipped: usize = self.parts[..position.part.into()].iter().map(Vec::len).sum();
        base + skipped as u64 + u64::from(position.offset)
    }

    pub fn position_of(&self, label: Label) -> Position {
        self.labels[label.0 as usize].expect("every label is bound")
    }

    pub fn address_of_label(&self, label: Label, base: u64) -> u64 {
        self.address_of(self.position_of(label), base)
    }

    pub fn total_length(&self) -> u64 {
        self.parts.iter().map(|part| part.len() as u64).sum()
    }

    /// The code as it must be at `base`. The functions resolve the targets of their names.
    pub fn finish(
        self,
        base: u64,
        translation_of: impl Fn(u64) -> u64,
        baseline_of: impl Fn(u64) -> u64,
    ) -> Vec<u8> {
        let mut code = self.parts.concat();
        for reference in &self.references {
            let target = match reference.target {
                Target::Label(label) => self.address_of_label(label, base),
                Target::Beside(label, distance) => {
                    self.address_of_label(label, base).wrapping_add_signed(distance.into())
                }
                Target::Translation(address) => translation_of(address),
                Target::Baseline(address) => baseline_of(address),
                Target::Address(address) => address,
            };
            let field = self.address_of(reference.field, base);
            // Only decoded data can refer to an address that is out of reach.
            let distance = target.wrapping_sub(field + u64::from(reference.tail)) as u32;
            code[(field - base) as usize..][..4].copy_from_slice(&distance.to_le_bytes());
        }
        code
    }
}
