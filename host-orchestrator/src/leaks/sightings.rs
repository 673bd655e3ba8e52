//! Sorts what the analyzer saw by instruction and kind, and says how many outcomes each had.

use std::collections::BTreeMap;

use cfx_analyzer::Observation;
use cfx_formats::exposure::{Counts, Exposure, Footprint, LINE_BYTES, PAGE_BYTES};
use cfx_formats::finding::{FindingKind, Outcomes};
use cfx_formats::repeats::Repeats;

use super::Key;
use crate::symbols::Place;

const ADDRESS_SPACE: u64 = 1 << 47;
/// More than the cycles of any division, root or x87 function.
const LATENCIES: u64 = 1024;

pub struct Sighting {
    pub outcomes: Outcomes,
    /// Executions by their callers, innermost first.
    pub stacks: BTreeMap<Vec<Place>, u64>,
}

/// In a hardened run, several instructions stand for one of the original.
pub fn of(Observation { exposures, repeats, .. }: &Observation) -> BTreeMap<Key, Sighting> {
    let mut sightings = BTreeMap::<Key, Sighting>::new();
    for (exposure, kind) in
        exposures.sites.iter().flat_map(|it| FindingKind::ALL.map(|kind| (it, kind)))
    {
        let place = (exposure.module.clone(), exposure.address);
        if count(exposure.counts(), kind) == 0 {
            continue;
        }
        let outcomes = outcomes(exposure, kind, repeats);
        let sighting = sightings
            .entry((place, kind))
            .or_insert(Sighting { outcomes, stacks: BTreeMap::new() });
        sighting.outcomes = Outcomes {
            all: sighting.outcomes.all.max(outcomes.all),
            page: sighting.outcomes.page.max(outcomes.page),
            picks: sighting.outcomes.picks.max(outcomes.picks),
        };
        for stack in exposure.stacks.iter().filter(|stack| count(stack.counts, kind) > 0) {
            let calls = exposures.return_addresses(stack);
            let calls = calls.map(|(module, after)| (module.into(), after.saturating_sub(1)));
            let sum = sighting.stacks.entry(calls.collect()).or_default();
            *sum = sum.saturating_add(count(stack.counts, kind));
        }
    }
    sightings
}

fn count(counts: Counts, kind: FindingKind) -> u64 {
    match kind {
        FindingKind::Branch => counts.branches,
        FindingKind::Address => counts.accesses,
        FindingKind::Latency => counts.slow_operands,
        FindingKind::Repeat => counts.repeating_stores,
    }
}

fn outcomes(exposure: &Exposure, kind: FindingKind, repeats: &Repeats) -> Outcomes {
    let for_all = |ways: u64| Outcomes { all: ways.max(2), page: ways.max(2), picks: 1 };
    match kind {
        FindingKind::Branch => for_all(exposure.targets.map_or(2, |targets| targets.addresses)),
        FindingKind::Address => {
            let unknown = Footprint { reach: ADDRESS_SPACE, ..Footprint::default() };
            let footprint = exposure.footprint.unwrap_or(unknown);
            let [all, page] = [LINE_BYTES, PAGE_BYTES].map(|size| units(&footprint, size));
            Outcomes { all, page, picks: footprint.choices.max(1) }
        }
        // How often a string instruction repeats shows in the memory that it touches, too.
        FindingKind::Latency if exposure.most_repetitions > 0 => {
            for_all(exposure.most_repetitions.saturating_add(1))
        }
        FindingKind::Latency => Outcomes { all: LATENCIES, page: 1, picks: 1 },
        // Which of the secret stores repeats, and to the state before or after which other, if any.
        FindingKind::Repeat => {
            let stores = repeats.secret_stores.saturating_mul(2).saturating_add(1);
            Outcomes { all: stores, page: 1, picks: 2 }
        }
    }
}

/// Among how many aligned units of `size` bytes a secret can choose, wherever its table starts.
fn units(footprint: &Footprint, size: u64) -> u64 {
    (footprint.reach.clamp(1, ADDRESS_SPACE) - 1).div_ceil(size) + 1
}
