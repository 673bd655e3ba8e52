//! Encodes instructions into three sections: the usual paths, the rare ones, and shared routines.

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(u32);

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Label(Label),
    /// The fastest translation of the instruction at this address.
    Translation(u64),
    /// Its per-instruction translation, which assumes nothing.
    Baseline(u64),
    /// This very address.
    Address(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub section: Section,
    pub offset: u32,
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
    lengths: [usize; 2],
    references: usize,
}

/// The end of a short jump that has no target yet.
#[must_use]
pub struct Skip(Position);

pub struct Assembler {
    sections: [Vec<u8>; 3],
    pub section: Section,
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
            sections: Default::default(),
            section: Section::Hot,
            labels: Vec::new(),
            references: Vec::new(),
            encoder: Encoder::new(64),
            buffer: Vec::new(),
            failed: false,
        }
    }
}

impl Assembler {
    pub fn length(&self, section: Section) -> usize {
        self.sections[section as usize].len()
    }

    pub fn position(&self) -> Position {
        Position { section: self.section, offset: self.length(self.section) as u32 }
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            lengths: [Section::Hot, Section::Cold].map(|section| self.length(section)),
            references: self.references.len(),
        }
    }

    /// Where the code starts that each section has got since the checkpoint.
    pub fn added_since(&self, checkpoint: Checkpoint) -> impl Iterator<Item = Position> {
        let starts = [Section::Hot, Section::Cold].into_iter().zip(checkpoint.lengths);
        let grown = starts.filter(|(section, start)| self.length(*section) > *start);
        grown.map(|(section, start)| Position { section, offset: start as u32 })
    }

    pub fn rewind(&mut self, checkpoint: Checkpoint) {
        for (section, length) in self.sections.iter_mut().zip(checkpoint.lengths) {
            section.truncate(length);
        }
        let later = self.references.split_off(checkpoint.references);
        self.references.extend(later.into_iter().filter(|it| it.field.section == Section::Shared));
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
        self.sections[self.section as usize].extend_from_slice(bytes);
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
        self.sections[self.section as usize].extend_from_slice(&self.buffer);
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
        assert_eq!(from.section, self.section);
        let distance = i8::try_from(self.position().offset - from.offset);
        self.failed |= distance.is_err();
        self.sections[from.section as usize][from.offset as usize - 1] =
            distance.unwrap_or(0) as u8;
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
        let skipped: usize = self.sections[..position.section as usize].iter().map(Vec::len).sum();
        base + skipped as u64 + u64::from(position.offset)
    }

    pub fn position_of(&self, label: Label) -> Position {
        self.labels[label.0 as usize].expect("every label is bound")
    }

    pub fn address_of_label(&self, label: Label, base: u64) -> u64 {
        self.address_of(self.position_of(label), base)
    }

    pub fn total_length(&self) -> u64 {
        self.sections.iter().map(|section| section.len() as u64).sum()
    }

    /// The code as it must be at `base`. The functions resolve the targets of their names.
    pub fn finish(
        self,
        base: u64,
        translation_of: impl Fn(u64) -> u64,
        baseline_of: impl Fn(u64) -> u64,
    ) -> Vec<u8> {
        let mut code = self.sections.concat();
        for reference in &self.references {
            let target = match reference.target {
                Target::Label(label) => self.address_of_label(label, base),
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
