//! Finds every address at which an instruction may start.
//!
//! Too many is harmless, since translated data never runs; too few stops the program. So a sweep
//! decodes all code, and then anything that looks like a pointer into it starts a further stream.
//!
//! Older linkers put read-only data in the code segment, where its translation would be most of the
//! output. Sections, where present, leave it out, unless a symbol or the profile says that it is code.

use std::ops::Range;

use cfx_x86::flow::{direct_target, falls_through};
use cranelift_entity::PrimaryMap;
use cranelift_entity::packed_option::PackedOption;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};

use crate::read::index::{Index, Indices};
use crate::read::module::Module;

/// Keeps discovery linear where many references point into one long run of plausible offsets.
const JUMP_TABLE_LIMIT: usize = 4096;

pub struct Instructions {
    /// The sweep's instructions in address order, then the streams that overlap them.
    pub all: PrimaryMap<Index, Instruction>,
    pub swept: Indices,
    /// For each byte from `start`, whether something that looks like a code pointer leads there.
    is_pointed_to: Vec<bool>,
    start: u64,
    /// For each byte from `start`, the instruction that starts there.
    index: Vec<PackedOption<Index>>,
}

impl Instructions {
    /// The sweep falls into step at each of the sorted `functions`.
    pub fn discover(
        module: &Module<'_>,
        functions: &[u64],
        executed: impl Iterator<Item = u64>,
    ) -> Self {
        let span = module.code_span();
        let index = vec![PackedOption::default(); (span.end - span.start) as usize];
        let was_added = vec![false; index.len()];
        let found = Self {
            all: PrimaryMap::new(),
            swept: Index::FIRST.until(Index::FIRST),
            is_pointed_to: was_added.clone(),
            start: span.start,
            index,
        };
        let pending = Pending { start: span.start, was_added, addresses: Vec::new() };
        let (segments, text) = (module.code_ranges(), text_of(module));
        let mut search = Search { module, functions, segments, text, found, pending };

        for range in search.text.clone() {
            search.sweep(range);
        }
        search.found.swept.end = search.found.all.next_key();
        search.pending.extend(functions.iter().copied().chain(executed));
        search.note_pointers_in_data();
        while let Some(address) = search.pending.addresses.pop() {
            search.follow(address);
        }
        search.found.all.shrink_to_fit();
        search.found
    }

    pub fn at(&self, address: u64) -> Option<Index> {
        self.index.get(usize::try_from(address.checked_sub(self.start)?).ok()?)?.expand()
    }

    pub fn is_pointed_to(&self, index: Index) -> bool {
        self.is_pointed_to[(self.all[index].ip() - self.start) as usize]
    }
}

struct Search<'a> {
    module: &'a Module<'a>,
    functions: &'a [u64],
    /// The executable segments, and the parts of them that are meant as code. Both are sorted.
    segments: Vec<Range<u64>>,
    text: Vec<Range<u64>>,
    found: Instructions,
    pending: Pending,
}

/// Addresses to follow. Each is taken once, however many references there are to it.
struct Pending {
    start: u64,
    was_added: Vec<bool>,
    addresses: Vec<u64>,
}

impl Pending {
    fn push(&mut self, address: u64) {
        let was_added = self.was_added.get_mut(address.wrapping_sub(self.start) as usize);
        if was_added.is_some_and(|was_added| !std::mem::replace(was_added, true)) {
            self.addresses.push(address);
        }
    }

    fn extend(&mut self, addresses: impl IntoIterator<Item = u64>) {
        addresses.into_iter().for_each(|address| self.push(address));
    }
}

fn text_of(module: &Module<'_>) -> Vec<Range<u64>> {
    let (segments, sections) = (module.code_ranges(), module.code_sections());
    let clipped = segments.iter().flat_map(|segment| {
        sections
            .iter()
            .map(|section| section.start.max(segment.start)..section.end.min(segment.end))
    });
    let mut ranges: Vec<_> = clipped.filter(|range| !range.is_empty()).collect();
    ranges.sort_by_key(|range| range.start);
    let disjoint = ranges.windows(2).all(|pair| pair[0].end <= pair[1].start);
    if ranges.is_empty() || !disjoint { segments } else { ranges }
}

fn is_within(ranges: &[Range<u64>], address: u64) -> bool {
    let position = ranges.partition_point(|range| range.end <= address);
    ranges.get(position).is_some_and(|range| range.contains(&address))
}

impl Search<'_> {
    /// Notes what may be the start of an instruction, and answers whether it is in code.
    fn suspect(&mut self, address: u64) -> bool {
        let is_code = is_within(&self.text, address);
        if is_code {
            self.pending.push(address);
        }
        is_code
    }

    /// The same for what looks like a pointer.
    fn suspect_pointer(&mut self, address: u64) -> bool {
        let is_code = self.suspect(address);
        if is_code {
            self.found.is_pointed_to[(address - self.found.start) as usize] = true;
        }
        is_code
    }

    fn sweep(&mut self, range: Range<u64>) {
        let (mut address, functions) = (range.start, self.functions);
        let mut functions =
            functions[functions.partition_point(|start| *start <= address)..].iter().peekable();
        while address < range.end {
            let next = self.add(address).map_or(address + 1, |instruction| instruction.next_ip());
            address = functions.next_if(|start| **start <= next).copied().unwrap_or(next);
            if address != next || next >= range.end {
                self.suspect(next);
            }
        }
    }

    fn follow(&mut self, mut address: u64) {
        while is_within(&self.segments, address) && self.found.at(address).is_none() {
            match self.add(address) {
                Some(instruction) if falls_through(&instruction) => address = instruction.next_ip(),
                _ => return,
            }
        }
    }

    fn add(&mut self, address: u64) -> Option<Instruction> {
        let instruction =
            Decoder::with_ip(64, self.module.bytes_at(address)?, address, DecoderOptions::NONE)
                .decode();
        if instruction.is_invalid() {
            return None;
        }
        self.found.index[(address - self.found.start) as usize] =
            self.found.all.push(instruction).into();
        self.note_references(&instruction);
        Some(instruction)
    }

    fn note_references(&mut self, instruction: &Instruction) {
        match direct_target(instruction) {
            Some(target) if !is_within(&self.text, instruction.ip()) => self.pending.push(target),
            Some(target) => _ = self.suspect(target),
            None => {}
        }
        if instruction.mnemonic() == Mnemonic::Lea && instruction.is_ip_rel_memory_operand() {
            let target = instruction.ip_rel_memory_address();
            self.suspect_pointer(target);
            let entries = self.module.bytes_at(target).unwrap_or_default().as_chunks().0.iter();
            // Position-independent jump tables hold 32-bit distances from their own start.
            let distances = entries.map(|entry| i32::from_le_bytes(*entry));
            let distances = distances.take_while(|distance| *distance != 0);
            self.note_jump_table(distances.map(|it| target.wrapping_add_signed(it.into())));
        } else if instruction.is_jmp_near_indirect() && instruction.memory_index_scale() == 8 {
            let table = self.module.bytes_at(instruction.memory_displacement64());
            let entries = table.unwrap_or_default().as_chunks().0.iter();
            self.note_jump_table(entries.copied().map(u64::from_le_bytes));
        } else if !self.module.is_position_independent() {
            let immediates = (0..instruction.op_count())
                .filter_map(|operand| instruction.try_immediate(operand).ok());
            immediates.for_each(|immediate| _ = self.suspect_pointer(immediate));
        }
    }

    /// A table ends before the first entry that does not lead to code.
    fn note_jump_table(&mut self, targets: impl Iterator<Item = u64>) {
        targets.take(JUMP_TABLE_LIMIT).all(|target| self.suspect_pointer(target));
    }

    /// Relocations, symbols, dynamic tags and absolute pointers are all aligned words in a segment.
    fn note_pointers_in_data(&mut self) {
        for segment in self.module.segments() {
            let words =
                self.module.bytes_at(segment.p_vaddr.next_multiple_of(8)).unwrap_or_default();
            for word in words.as_chunks().0.iter().copied().map(u64::from_le_bytes) {
                self.suspect_pointer(word);
            }
        }
    }
}
