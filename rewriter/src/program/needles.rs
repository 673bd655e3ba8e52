//! Finds what a string scan looks for: the value that it has broadcast over a vector, as `memchr` does.
//!
//! The position that the scan finds is as secret as this needle. Decoders look a key's characters up in an
//! alphabet that way.

use std::collections::{HashMap, HashSet};

use cfx_emit::tags::rules::{ScannedLanes, scanned_lanes};
use cfx_x86::flow::is_call;
use cfx_x86::registers::{RegisterSet, Vector};

use super::{Index, Program};

/// For the instructions that may find a position, in functions that broadcast: the registers that hold their
/// needles, or `None` if one may have been overwritten by then.
pub fn find(program: &Program<'_>) -> HashMap<Index, Option<RegisterSet>> {
    let with_role =
        |role| program.instructions.all.keys().filter(move |it| has(program, *it, role));
    let functions: HashSet<_> =
        with_role(ScannedLanes::Broadcasts).map(|it| program.function_of(it)).collect();
    let finders =
        with_role(ScannedLanes::Finds).filter(|it| functions.contains(&program.function_of(*it)));
    finders.map(|finder| (finder, needles_of(program, finder))).collect()
}

fn has(program: &Program<'_>, index: Index, role: ScannedLanes) -> bool {
    scanned_lanes(program.instruction(index)) == Some(role)
}

fn needles_of(program: &Program<'_>, finder: Index) -> Option<RegisterSet> {
    let (mut seen, mut pending) = (HashSet::new(), vec![finder]);
    let mut needles = RegisterSet::NONE;
    while let Some(reader) = pending.pop() {
        for register in operands(program, reader) {
            for writer in writers(program, reader, register) {
                if has(program, writer, ScannedLanes::Broadcasts) {
                    needles |= register;
                } else if seen.insert(writer) {
                    pending.push(writer);
                }
            }
        }
    }
    let is_kept = |needle: Vector| {
        let writers = writers(program, finder, RegisterSet::low_half(needle));
        writers.into_iter().all(|it| has(program, it, ScannedLanes::Broadcasts))
    };
    needles.vectors().all(is_kept).then_some(needles)
}

/// The registers through which compared lanes may come to an instruction, one by one.
fn operands(program: &Program<'_>, index: Index) -> Vec<RegisterSet> {
    let read = program.effects[index].reads;
    match scanned_lanes(program.instruction(index)) {
        Some(ScannedLanes::Finds | ScannedLanes::Passes) => {
            read.gprs().map(RegisterSet::gpr).collect()
        }
        _ if is_call(program.instruction(index)) => Vec::new(),
        _ => read.vectors().map(RegisterSet::low_half).collect(),
    }
}

/// Within the function.
fn writers(program: &Program<'_>, reader: Index, register: RegisterSet) -> Vec<Index> {
    let function = program.function_of(reader);
    let (mut seen, mut pending, mut writers) = (HashSet::new(), vec![reader], Vec::new());
    while let Some(index) = pending.pop() {
        let sources = program.flow.sources(index).filter(|it| program.function_of(*it) == function);
        for source in sources.filter(|it| seen.insert(*it)) {
            let writes = program.effects[source].changes.overlaps(register)
                || is_call(program.instruction(source));
            if writes { &mut writers } else { &mut pending }.push(source);
        }
    }
    writers
}
