//! Bounds what findings leak, as the logarithm of the number of observations that an observer can make.
//!
//! The secrets that a bound covers are those under which only these instructions depend on a secret,
//! each at most `count` times and with at most `outcomes` outcomes. Such a run is decided by the list of
//! each instruction's outcomes, so the number of these lists bounds the observations of any observer.

use std::f64::consts::E;

use cfx_formats::finding::{Bounds, Finding, FindingKind};

/// Sums over findings, from which their joint bounds follow.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    path_bits: f64,
    line_bits: f64,
    line_set_bits: f64,
    page_bits: f64,
    latency_bits: f64,
    block_bits: f64,
    /// The most by which the misses, and the cycles of slow instructions, differ along one path.
    misses: f64,
    cycles: f64,
}

impl Tally {
    pub fn of<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Self {
        findings.into_iter().fold(Self::default(), Self::with)
    }

    pub fn with(mut self, finding: &Finding) -> Self {
        let count = finding.count as f64 * finding.outcomes.picks as f64;
        let outcomes = finding.outcomes.all.max(1) as f64;
        let bits = count * outcomes.log2();
        match finding.kind {
            FindingKind::Branch => self.path_bits += bits,
            FindingKind::Latency if finding.outcomes.page > 1 => self.path_bits += bits,
            FindingKind::Address => {
                self.line_bits += bits;
                self.line_set_bits += subset_bits(outcomes, count).min(bits);
                self.page_bits += count * (finding.outcomes.page.max(1) as f64).log2();
                self.misses += outcomes.min(count);
            }
            FindingKind::Latency => {
                self.latency_bits += bits;
                self.cycles += count * (outcomes - 1.0);
            }
            FindingKind::Repeat => self.block_bits += bits,
        }
        self
    }

    pub fn bounds(&self, secret_bits: Option<u64>) -> Bounds {
        let cap = secret_bits.map_or(f64::INFINITY, |bits| bits as f64);
        let shown = |bits: f64| (bits.min(cap) * 100.0).ceil() / 100.0;
        let times = (self.misses + 1.0).log2().min(self.line_set_bits)
            + (self.cycles + 1.0).log2().min(self.latency_bits);
        Bounds {
            access: shown(self.path_bits + self.line_set_bits),
            trace: shown(self.path_bits + self.line_bits),
            time: shown(self.path_bits + times),
            page: shown(self.path_bits + self.page_bits),
            ciphertext: shown(match self.block_bits > 0.0 {
                true => self.path_bits + self.block_bits,
                false => 0.0,
            }),
            all: shown(self.path_bits + self.line_bits + self.latency_bits + self.block_bits),
        }
    }
}

/// At least the logarithm of the number of ways to choose up to `most` of `lines`.
fn subset_bits(lines: f64, most: f64) -> f64 {
    match most.min(lines) {
        0.0 => 0.0,
        most => (most * (E * lines / most).log2()).min(lines),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use cfx_formats::finding::{Frame, Outcomes};

    use super::*;

    fn finding(kind: FindingKind, count: u64, all: u64, page: u64) -> Finding {
        let (at, outcomes, bits) =
            (Frame::default(), Outcomes { all, page, picks: 1 }, Bounds::default());
        Finding { kind, at, count, outcomes, bits, stacks: Vec::new(), fingerprint: String::new() }
    }

    #[test]
    fn no_observer_tells_more_runs_apart_than_its_bound_allows() {
        const LINES_OF_A_PAGE: u64 = 4;
        for (lines, count) in [(1, 3), (2, 1), (2, 9), (5, 2), (8, 5), (16, 3), (40, 2)] {
            let access =
                finding(FindingKind::Address, count, lines, lines.div_ceil(LINES_OF_A_PAGE));
            let bounds = Tally::of([&access]).bounds(None);
            let digits = |run: u64| (0..count as u32).map(move |at| run / lines.pow(at) % lines);
            let seen = |observe: &dyn Fn(Vec<u64>) -> Vec<u64>| {
                let runs = (0..lines.pow(count as u32)).map(|run| observe(digits(run).collect()));
                (BTreeSet::from_iter(runs).len() as f64).log2()
            };
            let touched = |trace| Vec::from_iter(BTreeSet::from_iter(trace));
            let pages = |trace: Vec<u64>| trace.iter().map(|it| it / LINES_OF_A_PAGE).collect();
            for (bits, bound, slack) in [
                (seen(&|trace| trace), bounds.trace, 0.011),
                (seen(&pages), bounds.page, 0.011),
                (seen(&touched), bounds.access, 2.5),
                (seen(&|trace| vec![touched(trace).len() as u64]), bounds.time, 2.0),
            ] {
                assert!(bits <= bound && bound <= bits + slack, "{lines} {count} {bits} {bound}");
            }
        }
    }

    #[test]
    fn a_branch_shows_to_every_observer_and_the_secret_caps_them_all() {
        let findings =
            [finding(FindingKind::Branch, 10, 2, 2), finding(FindingKind::Latency, 3, 128, 1)];
        let Bounds { access, trace, time, page, all, .. } = Tally::of(&findings).bounds(None);
        assert_eq!([access, trace, time, page, all], [10.0, 10.0, 18.58, 10.0, 31.0]);
        let Bounds { trace, time, all, .. } = Tally::of(&findings).bounds(Some(16));
        assert_eq!([trace, time, all], [10.0, 16.0, 16.0]);
    }
}
