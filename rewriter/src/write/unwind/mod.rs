//! `.debug_frame`: how to unwind translated code, for a reader to whom the stack is masked.
//!
//! The process itself sees only original addresses, and uses the original tables. Here every fragment of
//! translated code gets an entry of its own, made from the rows of the instructions that it stands for.

mod changes;
mod expressions;
mod frames;
mod heights;
mod rows;

use crate::Error;
use crate::program::Program;
use crate::write::fragments;
use crate::write::translation::Translation;
use frames::{Change, Writer};
use heights::Heights;
use rows::{Row, Rows};

pub fn describe(program: &Program<'_>, translation: &Translation) -> Result<Vec<u8>, Error> {
    let (span, entries) = (program.module.code_span(), &program.unwind.entries);
    let inner = entries.iter().flat_map(|it| [it.code.start, it.code.end]);
    let bounds: Vec<u64> = [span.start].into_iter().chain(inner).chain([span.end]).collect();
    let (heights, mut writer) = (Heights::of(program), Writer::default());
    for fragments in
        fragments::by_part(translation, &bounds).chunk_by(|one, next| one.part == next.part)
    {
        // Entries alternate with the gaps between them.
        let part = fragments[0].part;
        let (code, entry) =
            (bounds[part]..bounds[part + 1], (part % 2 == 1).then(|| &entries[part / 2]));
        let rows = match entry.and_then(|entry| Rows::of(&program.unwind, entry)) {
            Some(rows) if rows.0.iter().all(|(_, row)| row.frame.height().is_some()) => rows,
            None if !program.functions.any_starts_in(&code) => continue,
            rows => heights.refine(code.clone(), rows.as_ref()),
        };
        let is_trampoline = entry.is_some_and(|entry| entry.is_signal_trampoline());
        for fragment in fragments {
            writer.add(&fragment.code, &changes::over(fragment, &rows, program), is_trampoline)?;
        }
        let changes = rows.0.iter().map(|(at, row)| Change { address: *at, row, original: None });
        writer.add(&code, &Vec::from_iter(changes), is_trampoline)?;
    }
    for (code, register) in &translation.routines {
        let way_back = expressions::first_lane(*register);
        let row = &Row::without_frame(&way_back);
        writer.add(code, &[Change { address: code.start, row, original: None }], false)?;
    }
    writer.finish()
}
