//! From an observation to its findings: named, bounded, and without those that are marked public.

pub mod bounds;
pub mod fingerprint;
pub mod public;
mod sightings;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cfx_analyzer::Observation;
use cfx_formats::finding::{Bounds, Finding, FindingKind, Stack};
use cfx_formats::tolerance::Pattern;

use self::bounds::Tally;
use self::public::Marks;
use crate::symbols::{Names, Place};
use crate::terminal::counted;

/// What tells the findings of one program apart.
pub type Key = (Place, FindingKind);

pub fn key(finding: &Finding) -> Key {
    ((finding.at.module.clone(), finding.at.address), finding.kind)
}

/// One run's findings.
pub struct Survey {
    /// In the order of their keys.
    pub findings: Vec<Finding>,
    /// Those of which every execution is marked, with a pattern that marks them.
    pub public: BTreeMap<Key, Pattern>,
    pub secret_bits: Option<u64>,
}

impl Survey {
    /// `observation` is in the terms of the original files.
    pub fn of(observation: &Observation, names: &mut Names, marks: &Marks) -> Self {
        let sightings = sightings::of(observation);
        let callers = sightings.values().flat_map(|sighting| sighting.stacks.keys().flatten());
        names.look_up(sightings.keys().map(|(place, _)| place).chain(callers));
        let secret_bits = observation.exposures.secret_bytes.checked_mul(8).filter(|it| *it > 0);
        let (mut findings, mut public) = (Vec::new(), BTreeMap::new());
        for ((place, kind), sighting) in sightings {
            let (at, mut stacks, mut mark) = (names.frame(&place), Vec::new(), None);
            for (callers, count) in sighting.stacks {
                let callers = Vec::from_iter(callers.iter().map(|place| names.frame(place)));
                match marks.covering(&at, &callers) {
                    Some(pattern) => mark = Some(pattern),
                    None => stacks.push(Stack { count, callers }),
                }
            }
            if stacks.is_empty() {
                public.extend(mark.map(|pattern| ((place, kind), pattern.clone())));
                continue;
            }
            stacks.sort_by_key(|stack| Reverse(stack.count));
            let count = stacks.iter().map(|stack| stack.count).fold(0, u64::saturating_add);
            let (outcomes, bits, fingerprint) =
                (sighting.outcomes, Bounds::default(), String::new());
            let mut finding = Finding { kind, at, count, outcomes, bits, stacks, fingerprint };
            finding.bits = Tally::of([&finding]).bounds(secret_bits);
            findings.push(finding);
        }
        fingerprint::assign(&mut findings);
        Self { findings, public, secret_bits }
    }

    pub fn bounds(&self) -> Bounds {
        Tally::of(&self.findings).bounds(self.secret_bits)
    }
}

pub fn noun(kind: FindingKind) -> &'static str {
    match kind {
        FindingKind::Branch => "secret branch",
        FindingKind::Address => "secret address",
        FindingKind::Latency => "secret latency",
        FindingKind::Repeat => "repeating store",
    }
}

pub fn plural(kind: FindingKind) -> &'static str {
    match kind {
        FindingKind::Branch => "secret branches",
        FindingKind::Address => "secret addresses",
        FindingKind::Latency => "secret latencies",
        FindingKind::Repeat => "repeating stores",
    }
}

pub fn number_of(count: usize, kind: FindingKind) -> String {
    if count == 1 { counted(1, noun(kind)) } else { format!("{count} {}", plural(kind)) }
}
