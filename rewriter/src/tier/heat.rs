//! How much of a function the profile saw run. It counts only instructions that touch memory.

use cranelift_entity::EntitySet;

use super::character::Character;
use crate::facts::Facts;
use crate::program::{Index, Indices};

pub fn executions(facts: &Facts<'_, '_>, code: Indices) -> u64 {
    let counts = code.iter().filter_map(|index| facts.site(index)).map(|site| site.executions);
    counts.fold(0, u64::saturating_add)
}

/// The starts of functions with loops that never ran, but lie near those that ran most. Another input often
/// takes a sibling of a busy function, made from the same template for other sizes.
pub fn neighbours(
    facts: &Facts<'_, '_>,
    functions: impl Iterator<Item = Indices>,
    character: Character,
) -> EntitySet<Index> {
    /// For each instruction that is chosen, so many accesses have run in the module.
    const PRICE: u64 = 100;
    const MOST_INSTRUCTIONS: u64 = 1 << 18;
    /// A function is busy if it has this part of them.
    const BUSY: u64 = 32;
    let program = facts.program;
    let (ran, others): (Vec<_>, Vec<_>) = functions.partition(|it| facts.is_profiled(it.start));
    let ran = Vec::from_iter(ran.into_iter().map(|code| (code, executions(facts, code))));
    let total = ran.iter().map(|(_, count)| *count).fold(0, u64::saturating_add);
    let busy = ran.iter().filter(|(_, count)| *count > total / BUSY);
    let busy = Vec::from_iter(busy.map(|(code, _)| program.address(code.start)));
    let has_loop = |code: &Indices| {
        let target = |index: Index| program.flow.edges[index].target;
        code.iter().any(|index| target(index).is_some_and(|to| (code.start..=index).contains(&to)))
    };
    // Where secrets are common, a version that is compiled for none gains nothing.
    let mut loops =
        Vec::from_iter(others.into_iter().filter(|it| character.has_few_secrets && has_loop(it)));
    loops.sort_by_cached_key(|code| {
        busy.iter().map(|start| start.abs_diff(program.address(code.start))).min()
    });
    let mut budget = (total / PRICE).min(MOST_INSTRUCTIONS);
    let afford = |code: Indices| {
        budget = budget.checked_sub(code.len() as u64)?;
        Some(code.start)
    };
    let mut chosen = EntitySet::new();
    chosen.extend(loops.into_iter().map_while(afford));
    chosen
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
