//! Unwind and exception tables for translated code, whose addresses are the ones on the stack.
//!
//! Every fragment of translated code gets an entry of its own, the rare paths included, made from the rows
//! and call sites of the instructions that it stands for.

mod call_sites;
mod changes;
mod expressions;
mod frames;
mod heights;
mod rows;

use std::ops::Range;

use gimli::{DW_EH_PE_datarel, DW_EH_PE_pcrel, DW_EH_PE_sdata4, DW_EH_PE_udata4};

use crate::Error;
use crate::program::Program;
use crate::read::unwind::{Entry, UnwindEntries};
use crate::write::fragments::{self, Fragment};
use crate::write::translation::Translation;
use frames::{Change, Description, Reader, Writer};
use heights::Heights;
use rows::{Row, Rows};

/// What the process reads, in the order in which it lies in memory.
pub struct UnwindTables {
    pub call_sites: Vec<u8>,
    pub frames: Vec<u8>,
    pub index: Vec<u8>,
}

/// The original code of one entry, or of a gap between two, and its translation.
struct Stretch<'a, 'file> {
    entry: Option<&'a Entry<'file>>,
    code: Range<u64>,
    fragments: &'a [Fragment<'a>],
}

pub struct Unwinding<'a, 'file> {
    program: &'a Program<'file>,
    translation: &'a Translation,
    /// The start of the code, the start and end of each entry, and the end of the code.
    bounds: Vec<u64>,
    /// Sorted by their part of `bounds`.
    fragments: Vec<Fragment<'a>>,
    /// Where a copy of a signal trampoline starts. Unwinders look it up by the byte before.
    trampolines: Vec<u64>,
}

impl<'a, 'file> Unwinding<'a, 'file> {
    pub fn of(program: &'a Program<'file>, translation: &'a Translation) -> Self {
        let entries = program.unwind.entries.iter();
        let (span, inner) =
            (program.module.code_span(), entries.flat_map(|it| [it.code.start, it.code.end]));
        let bounds: Vec<u64> = [span.start].into_iter().chain(inner).chain([span.end]).collect();
        let (fragments, trampolines) = (fragments::by_part(translation, &bounds), Vec::new());
        let unwinding = Self { program, translation, fragments, bounds, trampolines };
        let starts = unwinding.stretches().flat_map(|Stretch { entry, fragments, .. }| {
            let first = entry.filter(|it| it.is_signal_trampoline()).map(Entry::first_instruction);
            fragments.iter().filter(move |it| Some(it.original()) == first).map(|it| it.code.start)
        });
        Self { trampolines: starts.collect(), ..unwinding }
    }

    /// The tables as they must be at `address`, which is a multiple of eight.
    pub fn for_process(&self, address: u64) -> Result<UnwindTables, Error> {
        let unwind = &self.program.unwind;
        let described = || self.stretches().filter_map(|it| Some((it.entry?, it.fragments)));
        let (mut call_sites, mut tables) = (Vec::new(), Vec::new());
        for (entry, fragment) in described()
            .flat_map(|(it, fragments)| fragments.iter().map(move |fragment| (it, fragment)))
        {
            let place = address + call_sites.len() as u64;
            let table = entry.call_sites.as_ref();
            let table = table.and_then(|it| {
                call_sites::write(it, fragment, place, |pad| self.translation_of(pad))
            });
            tables.push(table.as_ref().map(|_| place));
            call_sites.extend(table.unwrap_or_default());
        }
        call_sites.resize(call_sites.len().next_multiple_of(8), 0);

        let frames_address = address + call_sites.len() as u64;
        let (mut writer, mut tables) =
            (Writer::new(Reader::Process(frames_address)), tables.iter());
        for (entry, fragments) in described() {
            let rows = Rows::of(unwind, entry);
            for (fragment, &call_sites) in fragments.iter().zip(&mut tables) {
                // Without its entry a function cannot be unwound, which stops the program; with the entry
                // but no call sites its handlers would be skipped in silence.
                let is_complete = call_sites.is_some() || entry.description.lsda().is_none();
                if let Some(rows) = rows.as_ref().filter(|_| is_complete) {
                    let changes = changes::over(fragment, rows, self.program);
                    let personality = entry.description.personality();
                    let plain = self.describe(Some(entry), fragment, &changes);
                    writer.add(&Description { personality, call_sites, ..plain })?;
                }
            }
        }
        let frames = writer.finish()?;
        let translated = UnwindEntries::parse(&frames, frames_address);
        let index = index(
            rows_of(unwind).chain(rows_of(&translated)),
            frames_address,
            frames_address + frames.len() as u64,
        );
        Ok(UnwindTables { call_sites, frames, index })
    }

    /// `.debug_frame`: the same for a reader to whom the stack is masked.
    pub fn for_debugger(&self) -> Result<Vec<u8>, Error> {
        let (heights, mut writer) = (Heights::of(self.program), Writer::new(Reader::Debugger));
        for Stretch { entry, code, fragments } in self.stretches() {
            let rows = match entry.and_then(|entry| Rows::of(&self.program.unwind, entry)) {
                Some(rows) if rows.0.iter().all(|(_, row)| row.frame.height().is_some()) => rows,
                None if !self.program.functions.any_starts_in(&code) => continue,
                rows => heights.refine(code.clone(), rows.as_ref()),
            };
            for fragment in fragments {
                writer.add(&self.describe(
                    entry,
                    fragment,
                    &changes::over(fragment, &rows, self.program),
                ))?;
            }
            // A signal frame holds the original address of the instruction that it interrupted.
            let changes = rows.0.iter();
            let changes: Vec<_> =
                changes.map(|(at, row)| Change { address: *at, row, original: None }).collect();
            writer.add(&Description { code, ..self.describe(entry, &fragments[0], &changes) })?;
        }
        for (code, register) in &self.translation.routines {
            let way_back = expressions::first_lane(*register);
            let row = &Row::without_frame(&way_back);
            writer.add(&Description {
                code: code.clone(),
                changes: &[Change { address: code.start, row, original: None }],
                is_signal_trampoline: false,
                personality: None,
                call_sites: None,
            })?;
        }
        writer.finish()
    }

    fn stretches(&self) -> impl Iterator<Item = Stretch<'_, 'file>> {
        self.fragments.chunk_by(|one, next| one.part == next.part).map(|fragments| {
            let part = fragments[0].part;
            let entry = (part % 2 == 1).then(|| &self.program.unwind.entries[part / 2]);
            Stretch { entry, code: self.bounds[part]..self.bounds[part + 1], fragments }
        })
    }

    fn translation_of(&self, address: u64) -> Option<u64> {
        let index = self.program.instructions.at(address)?;
        Some(self.translation.entry(index).translated.into())
    }

    /// No two descriptions overlap: gdb would find either.
    fn describe<'b>(
        &self,
        entry: Option<&Entry<'_>>,
        fragment: &Fragment<'_>,
        changes: &'b [Change<'b, 'file>],
    ) -> Description<'b, 'file> {
        let bound = |address: u64| address - u64::from(self.trampolines.contains(&address));
        Description {
            code: bound(fragment.code.start)..bound(fragment.code.end),
            changes,
            is_signal_trampoline: entry.is_some_and(|entry| entry.is_signal_trampoline()),
            personality: None,
            call_sites: None,
        }
    }
}

/// Where the code of each entry starts, and where the entry is.
fn rows_of(section: &UnwindEntries<'_>) -> impl Iterator<Item = [u64; 2]> {
    let place = |entry: &Entry<'_>| section.address + entry.description.offset() as u64;
    section.entries.iter().map(move |entry| [entry.code.start, place(entry)])
}

/// `.eh_frame_hdr`: the sorted table in which unwinders search for the entry of an address. It lists
/// the original's entries too, since a signal frame holds an original address.
fn index(rows: impl Iterator<Item = [u64; 2]>, frames_address: u64, address: u64) -> Vec<u8> {
    const VERSION: u8 = 1;
    let relative = |target: u64| target.wrapping_sub(address) as u32;
    let rows: Vec<[u64; 2]> = rows.collect();
    let words = [relative(frames_address).wrapping_sub(4), rows.len() as u32].into_iter();
    let encodings =
        [DW_EH_PE_pcrel | DW_EH_PE_sdata4, DW_EH_PE_udata4, DW_EH_PE_datarel | DW_EH_PE_sdata4];
    [VERSION]
        .into_iter()
        .chain(encodings.map(|encoding| encoding.0))
        .chain(words.chain(rows.into_iter().flatten().map(relative)).flat_map(u32::to_le_bytes))
        .collect()
}
