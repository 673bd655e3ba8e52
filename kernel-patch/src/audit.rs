//! Checks a trace with knowledge of the plaintext, which the observer lacks.
//!
//! This proves that registers were saved while the observer watched, and it needs no statistics:
//! one saved block that recurs, or one silent save, is a repeat.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::secret;
use crate::trace::{Sighting, Trace};

#[derive(Default)]
pub struct Audit {
    /// For each round, at how many addresses a register was written.
    pub saves: Vec<usize>,
    /// The general registers that were seen.
    pub registers: BTreeSet<usize>,
    pub repeats: Vec<Sighting>,
}

pub fn audit(trace: &Trace) -> Audit {
    let is_general = |seen: &Sighting| secret::registers_in(seen.content).next().is_some();
    // A saved zero looks like any zero, so it is known by the store that saves other values.
    let sightings = trace.rounds.iter().flat_map(|round| &round.sightings);
    let saving_sites: HashSet<_> =
        sightings.filter(|seen| is_general(seen)).filter_map(|seen| seen.site).collect();

    let mut audit = Audit::default();
    let mut held = HashSet::new();
    let mut first_round = HashMap::new();
    for (number, round) in trace.rounds.iter().enumerate() {
        let mut saves = HashSet::new();
        // A block that no store touched is the same save, seen again.
        for seen in round.sightings.iter().filter(|seen| seen.changed || seen.site.is_some()) {
            let again_here = !held.insert((seen.address, seen.content)) || !seen.changed;
            let general =
                is_general(seen) || seen.site.is_some_and(|site| saving_sites.contains(&site));
            if !general && !secret::is_vector(seen.content) {
                continue;
            }
            audit.registers.extend(secret::registers_in(seen.content));
            if seen.changed {
                saves.insert(seen.address);
            }
            // Frames move, so for them an equal save at another address counts too.
            let again_anywhere = *first_round.entry(seen.content).or_insert(number) < number;
            if again_here || general && again_anywhere {
                audit.repeats.push(*seen);
            }
        }
        audit.saves.push(saves.len());
    }
    audit
}
