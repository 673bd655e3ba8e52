//! Chooses the code that gets an optimized copy, and cuts it into traces.

use std::ops::Range;

use cfx_formats::settings::Optimize;
use iced_x86::{FlowControl, InstructionInfoFactory};

use crate::code::effects::Effects;
use crate::code::{Listing, falls_through};
use crate::translate::Class;
use crate::treatment::Treatments;

/// Keeps the passes' searches short.
const LONGEST_TRACE: usize = 2048;

/// Runs of instructions that control enters only at the first, in address order. Branches may leave
/// anywhere, and calls return into the same trace. A branch that `is_replaced` ends its trace.
pub fn traces(
    listing: &Listing<'_>,
    treatments: &Treatments<'_, '_>,
    optimize: Optimize,
    is_replaced: impl Fn(usize) -> bool,
) -> Vec<Range<usize>> {
    let mut traces: Vec<Range<usize>> = Vec::new();
    let mut info = InstructionInfoFactory::new();
    for block in blocks(listing) {
        let is_chosen = match optimize {
            Optimize::None => false,
            Optimize::Profiled => may_have_run(listing, treatments, block.clone(), &mut info),
            Optimize::All => true,
        };
        // A call ends its block.
        let end = block.end - usize::from(listing.is_cautious(block.end - 1));
        if !is_chosen || end == block.start {
            continue;
        }
        let runs_into = |last: &&mut Range<usize>| {
            last.end == block.start && leads_on(listing, last.end - 1) && !is_replaced(last.end - 1)
        };
        match traces.last_mut().filter(runs_into) {
            Some(last) if !is_head(listing, block.start) && last.len() < LONGEST_TRACE => {
                last.end = end
            }
            Some(_) => traces.push(block.start..end),
            None if is_head(listing, block.start) => traces.push(block.start..end),
            None => {}
        }
    }
    traces
}

/// Whether control can come to the instruction from elsewhere than the one before it.
pub fn is_head(listing: &Listing<'_>, index: usize) -> bool {
    listing.marks(index).is_branched_to || is_entered_indirectly(listing, index)
}

pub fn is_entered_indirectly(listing: &Listing<'_>, index: usize) -> bool {
    let address = listing.instructions.all[index].ip();
    listing.instructions.is_pointed_to(index)
        || listing.functions.starts().binary_search(&address).is_ok()
}

fn leads_on(listing: &Listing<'_>, index: usize) -> bool {
    let instruction = &listing.instructions.all[index];
    falls_through(instruction) && listing.instructions.at(instruction.next_ip()) == Some(index + 1)
}

/// The basic blocks of the sweep.
fn blocks(listing: &Listing<'_>) -> impl Iterator<Item = Range<usize>> {
    let (mut start, swept) = (0, listing.instructions.swept);
    (0..swept).filter_map(move |index| {
        let is_last = index + 1 == swept
            || listing.instructions.all[index].flow_control() != FlowControl::Next
            || !leads_on(listing, index)
            || is_head(listing, index + 1)
            || index - start == LONGEST_TRACE;
        is_last.then(|| std::mem::replace(&mut start, index + 1)..index + 1)
    })
}

/// The profile lists only instructions that touch memory.
fn may_have_run(
    listing: &Listing<'_>,
    treatments: &Treatments<'_, '_>,
    block: Range<usize>,
    info: &mut InstructionInfoFactory,
) -> bool {
    let code = &listing.instructions.all[block];
    let is_missing = |instruction| {
        let effects = Effects::of(instruction, info);
        // A repeated string instruction may have had a count of zero.
        (effects.loads || effects.stores) && Class::of(instruction, &effects) != Class::String
    };
    code.iter().any(|instruction| treatments.site(instruction).is_some())
        || treatments.is_profiled(code[0].ip()) && !code.iter().any(is_missing)
}
