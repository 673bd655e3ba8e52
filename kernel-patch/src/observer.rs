//! Tries to read the secret from a trace as a hypervisor would: by testing blocks for equality.
//!
//! Contents serve only as keys here. A sign leaks if it recurs, always with the same bit, more
//! often than chance explains.

use std::collections::{BTreeMap, HashMap};

use crate::trace::{Site, Trace};

/// The bound on the probability of accusing a trace that does not depend on the secret.
const FALSE_ALARM: f64 = 1e-6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sign {
    /// A block has a content. Ciphertext shows this.
    Holds { address: u64, content: u128 },
    /// A store changes memory, or is silent. Ciphertext shows this too.
    Store { site: Site, changed: bool },
    /// A content is written, wherever. Ciphertext hides this, but it is what patience would
    /// yield, once a moving frame had come back to the same place.
    Appears { content: u128 },
}

pub struct Verdict {
    pub leaks: Vec<Sign>,
    /// In how many rounds the best single block's ciphertext gives the right bit. Zero if no
    /// block leaks.
    pub recovered: usize,
    /// How often a sign had to recur to count. Leaks rarer than this are left to the audit.
    pub threshold: usize,
}

#[derive(Default)]
struct Tally {
    /// The number of rounds with the sign, by their bit.
    rounds: [usize; 2],
    last_round: Option<usize>,
}

pub fn observe(trace: &Trace) -> Verdict {
    let tallies = tally(trace);
    let ones = trace.rounds.iter().filter(|round| round.bit).count();
    let bits = [trace.rounds.len() - ones, ones];
    let threshold = threshold(&tallies, bits);
    let mut verdict = Verdict { leaks: Vec::new(), recovered: 0, threshold };
    for (sign, tally) in tallies {
        let ([seen, 0] | [0, seen]) = tally.rounds else { continue };
        if seen < threshold {
            continue;
        }
        verdict.leaks.push(sign);
        if let Sign::Holds { .. } = sign {
            // The guess is one bit where the sign shows, and the other where it does not.
            let others = bits[usize::from(tally.rounds[1] == 0)];
            verdict.recovered = verdict.recovered.max(seen + others);
        }
    }
    verdict
}

fn tally(trace: &Trace) -> HashMap<Sign, Tally> {
    let mut tallies: HashMap<Sign, Tally> = HashMap::new();
    for (number, round) in trace.rounds.iter().enumerate() {
        for sighting in &round.sightings {
            let (content, changed) = (sighting.content, sighting.changed);
            let signs = [
                Some(Sign::Holds { address: sighting.address, content }),
                sighting.site.map(|site| Sign::Store { site, changed }),
                changed.then_some(Sign::Appears { content }),
            ];
            for sign in signs.into_iter().flatten() {
                let tally = tallies.entry(sign).or_default();
                if tally.last_round.replace(number) != Some(number) {
                    tally.rounds[usize::from(round.bit)] += 1;
                }
            }
        }
    }
    tallies
}

/// The least count such that, of all signs seen at least as often, none is likely to keep to one
/// bit by chance.
fn threshold(tallies: &HashMap<Sign, Tally>, bits: [usize; 2]) -> usize {
    let mut signs_by_count = BTreeMap::new();
    for tally in tallies.values() {
        *signs_by_count.entry(tally.rounds[0] + tally.rounds[1]).or_insert(0.0) += 1.0;
    }
    let total = bits[0] + bits[1];
    let all_among = |rounds: usize, count: usize| -> f64 {
        (0..count).map(|i| rounds.saturating_sub(i) as f64 / (total - i) as f64).product()
    };
    let mut risk = 0.0;
    for (count, signs) in signs_by_count.into_iter().rev() {
        risk += signs * (all_among(bits[0], count) + all_among(bits[1], count));
        if risk > FALSE_ALARM {
            return count + 1;
        }
    }
    1
}
