//! The figures of the closed programs, as tables and against their goals.

use std::collections::BTreeMap;

use cfx_formats::cost::Spread;

use super::builds::{ROUND_TIME, ROUNDS};
use super::catalog::{AIMS, Aim, Baseline, CASES, Case};
use super::welch::THRESHOLD;
use crate::goal::{Goal, Unit};
use crate::markdown::{self, FAILED, LEAK_MARK, NOT_RUN};
use crate::results::Section;

type Row = (&'static Case, Result<Measured, String>);

pub struct Measured {
    pub findings: Findings,
    /// The secrets whose results were compared.
    pub compared: usize,
    /// For each of the case's timed sizes.
    pub costs: Vec<Costs>,
    /// The operations, and t of the original, of masking alone, and of the closed build.
    pub timing: Option<(usize, [f64; 3])>,
}

/// Secret branches, addresses and latencies, by the report of the closed build.
#[derive(Default)]
pub struct Findings {
    pub before: usize,
    pub closed: usize,
    /// How many for each reason.
    pub open: BTreeMap<String, usize>,
    pub rounds: u32,
    pub is_masked: bool,
}

impl Findings {
    /// With nothing found before, the analysis has missed the secret.
    fn are_all_closed(&self) -> bool {
        self.before > 0 && self.open.is_empty() && self.is_masked
    }
}

pub struct Costs {
    original_seconds: f64,
    masked: Spread,
    closed: Spread,
    closed_over_masked: Spread,
}

impl Costs {
    /// Each round has the seconds of the original, of masking alone, and of the closed build.
    pub fn of(rounds: &[[f64; 3]]) -> Option<Self> {
        let ratio = |over: usize, under: usize| {
            Spread::of(rounds.iter().map(|it| it[over] / it[under]).filter(|it| it.is_finite()))
        };
        Some(Self {
            original_seconds: Spread::of(rounds.iter().map(|round| round[0]))?.median,
            masked: ratio(1, 0)?,
            closed: ratio(2, 0)?,
            closed_over_masked: ratio(2, 1)?,
        })
    }
}

pub fn section(rows: &[Row]) -> Section {
    let measured =
        Vec::from_iter(rows.iter().filter_map(|(case, it)| Some((*case, it.as_ref().ok()?))));
    let text = format!(
        "### Cost\n\n\
         Medians of up to {ROUNDS} rounds, in which each program runs for about {} ms. A figure with\
         {LEAK_MARK} is that of a build with an open finding, and does not count.\n\n{}\n\
         ### Findings\n\n\
         Secret branches, addresses and latencies by the report. More can be closed or open than the \
         original shows, since linearizing makes further values secret. The compared secrets are not \
         the analysed ones, and each gave the original's result.\n\n{}\n\
         ### Timing test\n\n\
         Welch's |t| between a fixed secret and random ones. Above {THRESHOLD}, in bold, time shows the \
         secret. A row says nothing unless one of the two controls is above it.\n\n{}",
        ROUND_TIME.as_millis(),
        cost_table(rows),
        findings_table(&measured),
        timing_table(&measured),
    );
    let goals = AIMS.iter().map(|aim| goal(aim, &measured)).collect();
    Section { text, goals, failures: rows.iter().filter_map(failure).collect() }
}

fn cost_table(rows: &[Row]) -> String {
    let mut lines = Vec::new();
    for (case, measured) in rows {
        for (number, (target, aim)) in case.timed.iter().enumerate() {
            let figures = measured.as_ref().map(|measured| {
                let Costs { original_seconds, masked, closed, closed_over_masked } =
                    &measured.costs[number];
                let mark = if measured.findings.are_all_closed() { "" } else { LEAK_MARK };
                [
                    markdown::time(*original_seconds),
                    markdown::ratio(masked),
                    markdown::ratio(closed) + mark,
                    markdown::ratio(closed_over_masked) + mark,
                ]
            });
            let figures = figures.unwrap_or([NOT_RUN, NOT_RUN, FAILED, NOT_RUN].map(String::from));
            let papers = aim.map_or(NOT_RUN, |aim| aim.papers).into();
            let label = [case.name(target), format!("`{}`", case.channels)];
            lines.push(label.into_iter().chain(figures).chain([papers]).collect());
        }
    }
    let headings = [
        "Target",
        "Channels",
        "Original",
        "Masking alone",
        "Closed",
        "Over masking alone",
        "Papers",
    ];
    markdown::table(&headings, &lines)
}

fn findings_table(measured: &[(&Case, &Measured)]) -> String {
    let line = |(case, measured): &(&Case, &Measured)| {
        let Findings { before, closed, open, rounds, is_masked } = &measured.findings;
        let reasons =
            open.iter().map(|(why, count)| format!("{count}: {}", why.replace('|', "\\|")));
        let reasons = reasons.chain((!is_masked).then(|| "the verdict is not `protected`".into()));
        let counts = [case.analysed, measured.compared, *before, *closed, open.values().sum()];
        let counts = counts.map(|count| count.to_string());
        let rest = [rounds.to_string(), Vec::from_iter(reasons).join("<br>")];
        [case.name(case.short)].into_iter().chain(counts).chain(rest).collect()
    };
    let headings = [
        "Target",
        "Analysed",
        "Compared",
        "Findings in the original",
        "Closed",
        "Open",
        "Rounds",
        "Why open",
    ];
    markdown::table(&headings, &Vec::from_iter(measured.iter().map(line)))
}

fn timing_table(measured: &[(&Case, &Measured)]) -> String {
    let line = |(case, measured): &(&Case, &Measured)| {
        let show = |t: f64| if t > THRESHOLD { format!("**{t:.1}**") } else { format!("{t:.1}") };
        let (samples, t) = match measured.timing {
            Some((samples, t)) => (samples.to_string(), t.map(show)),
            None => ("too slow".into(), [NOT_RUN; 3].map(String::from)),
        };
        [case.name(case.short), samples].into_iter().chain(t).collect()
    };
    let headings = ["Target", "Operations", "Original", "Masking alone", "Closed"];
    markdown::table(&headings, &Vec::from_iter(measured.iter().map(line)))
}

/// Judged by the slowest of the targets that have this aim.
fn goal(aim: &Aim, measured: &[(&Case, &Measured)]) -> Goal {
    let is_its = |timed: &(&str, Option<Aim>)| timed.1.as_ref() == Some(aim);
    let counted = measured.iter().filter(|(_, measured)| measured.findings.are_all_closed());
    let costs = counted.flat_map(|(case, measured)| case.timed.iter().zip(&measured.costs));
    let ratios = costs.filter(|(timed, _)| is_its(timed)).map(|(_, costs)| match aim.baseline {
        Baseline::Original => costs.closed.median,
        Baseline::MaskingAlone => costs.closed_over_masked.median,
    });
    let needed = CASES.iter().flat_map(|case| case.timed).filter(|timed| is_its(timed)).count();
    Goal::at_most(aim.what, aim.limit, Unit::Times, ratios.clone().reduce(f64::max))
        .over(ratios.count(), needed)
}

fn failure((case, measured): &Row) -> Option<String> {
    let cause = match measured {
        Err(cause) => cause,
        Ok(it) if case.has_aim() && !it.findings.are_all_closed() => "the build is not closed",
        Ok(_) => return None,
    };
    Some(format!("{}: {cause}", case.name(case.short)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn closed(case: &Case, seconds: f64) -> Measured {
        let costs = case.timed.iter().map(|_| Costs::of(&[[1.0, 2.0, seconds]]).unwrap()).collect();
        let findings = Findings { before: 1, closed: 1, is_masked: true, ..Findings::default() };
        Measured { findings, compared: 2000, costs, timing: Some((2000, [50.0, 40.0, 1.0])) }
    }

    #[test]
    fn a_goal_is_judged_against_its_baseline_and_only_by_closed_builds() {
        let mut rows = Vec::from_iter(CASES.iter().map(|case| (case, Ok(closed(case, 2.2)))));
        rows[1].1 = Ok(closed(&CASES[1], 26.0));
        let verdicts = |rows: &[Row]| Vec::from_iter(section(rows).goals.iter().map(Goal::verdict));
        let expected = ["**missed by 1.00×**", "**missed by 0.05×**", "met, with 0.05× to spare"];
        assert_eq!(verdicts(&rows)[..3], expected);
        assert!(
            section(&rows).text.contains("| curve/p256:16 | 2000 | **50.0** | **40.0** | 1.0 |")
        );

        for spoilt in [1, CASES.len() - 1] {
            rows[spoilt].1.as_mut().unwrap().findings.open.insert("no extent".into(), 3);
        }
        assert_eq!(verdicts(&rows)[0], "not judged: 6 of 7 figures count");
        assert_eq!(section(&rows).failures, ["mbedtls/aes: the build is not closed"]);
        assert!(section(&rows).text.contains("| 1 | 1 | 3 | 0 | 3: no extent |"));
    }
}
