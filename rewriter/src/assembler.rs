//! Encodes instructions into two sections: the usual paths, and after them the rare ones.

use iced_x86::{ConditionCode, Encoder, IcedError, Instruction};

pub const JRCXZ: u8 = 0xe3;
pub const BREAKPOINT: u8 = 0xcc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    Hot,
    Cold,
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

pub struct Assembler {
    sections: [Vec<u8>; 2],
    pub section: Section,
    labels: Vec<Option<Position>>,
    references: Vec<Reference>,
    encoder: Encoder,
    buffer: Vec<u8>,
    /// Set by an instruction that cannot be encoded, until the next [`Self::rewind`].
    pub failed: bool,
}

impl Assembler {
    pub fn new() -> Self {
        Self {
            sections: [Vec::new(), Vec::new()],
            section: Section::Hot,
            labels: Vec::new(),
            references: Vec::new(),
            encoder: Encoder::new(64),
            buffer: Vec::new(),
            failed: false,
        }
    }

    pub fn length(&self, section: Section) -> usize {
        self.sections[section as usize].len()
    }

    pub fn position(&self) -> Position {
        Position { section: self.section, offset: self.length(self.section) as u32 }
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            lengths: self.sections.each_ref().map(Vec::len),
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
        self.references.truncate(checkpoint.references);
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
        self.encoder.set_buffer(std::mem::take(&mut self.buffer));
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
    fn relative(&mut self, opcode: &[u8], target: Target) {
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

    /// A jump that is not taken as long as a secret stays within what the profile saw.
    pub fn guard(&mut self, condition: ConditionCode, target: Target) {
        self.bytes(&[cfx_abi::marker::GUARD_PREFIX]);
        self.jump_if(condition, target);
    }

    pub fn mark_linear_copy(&mut self, copy: Target) {
        self.relative(&cfx_abi::marker::HAS_LINEAR_COPY, copy);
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
        let skipped = if position.section == Section::Cold { self.length(Section::Hot) } else { 0 };
        base + skipped as u64 + u64::from(position.offset)
    }

    pub fn address_of_label(&self, label: Label, base: u64) -> u64 {
        self.address_of(self.labels[label.0 as usize].expect("every label is bound"), base)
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
