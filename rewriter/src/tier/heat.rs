//! How much of a function the profile saw run. It counts only instructions that touch memory.

use cranelift_entity::EntitySet;

use crate::facts::Facts;
use crate::program::{Index, Indices};

pub fn executions(facts: &Facts<'_, '_>, code: Indices) -> u64 {
    let counts = code.iter().filter_map(|index| facts.site(index)).map(|site| site.executions);
    counts.fold(0, u64::saturating_add)
}

/// Adds the starts of those of a function's blocks that ran, or lie between two that may have.
pub fn find_likely(facts: &Facts<'_, '_>, blocks: &[Indices], likely: &mut EntitySet<Index>) {
    let has_run = |block: &Indices| {
        let touches_memory = |it: &Index| facts.effects(*it).loads || facts.effects(*it).stores;
        block.iter().find(touches_memory).map(|index| facts.site(index).is_some())
    };
    let runs: Vec<Option<bool>> = blocks.iter().map(has_run).collect();
    let may_have_run = |index: Index| {
        let position = blocks.partition_point(|block| block.end <= index);
        blocks
            .get(position)
            .is_none_or(|block| index < block.start || runs[position] != Some(false))
    };
    let any_or_none =
        |neighbours: Vec<Index>| neighbours.is_empty() || neighbours.into_iter().any(may_have_run);
    let flow = &facts.program.flow;
    let is_likely = |(block, has_run): &(&Indices, &Option<bool>)| {
        has_run.unwrap_or_else(|| {
            let last = block.start.plus(block.len() - 1);
            any_or_none(flow.sources(block.start).collect())
                && any_or_none(flow.edges[last].successors().collect())
        })
    };
    likely.extend(blocks.iter().zip(&runs).filter(is_likely).map(|(block, _)| block.start));
}
