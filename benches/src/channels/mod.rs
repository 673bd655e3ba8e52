//! What closing the cache and timing channels costs, and whether time still shows the secret.

mod builds;
mod catalog;
mod tables;
mod welch;

use anyhow::{Context, Result};
use cfx_formats::drift::Drift;
use cfx_formats::finding::{FindingKind, Frame};
use cfx_formats::report::{Report, Verdict};
use cfxctl::terminal::progress::Step;

use self::builds::Builds;
pub use self::catalog::{CASES, Case};
use self::tables::{Costs, Findings, Measured};
use crate::Part;
use crate::results::Results;
use crate::workshop::{Workshop, in_parallel};

/// Builds on all processors, then times with nothing else running.
pub fn measure(workshop: &Workshop, cases: &[&'static Case], results: &mut Results) -> Result<()> {
    let step = Step::start("Closing the cache and timing channels");
    // The slowest first, so that the processors finish together.
    let reversed = Vec::from_iter(cases.iter().copied().rev());
    let hardened = in_parallel(&reversed, |case| {
        let builds = Builds::compile(workshop, case)?;
        let report = builds.harden()?;
        step.update(case.name(case.short));
        Ok((builds, report))
    });
    workshop.settle()?;
    step.finish();

    let (step, mut rows) = (Step::start("Timing the closed programs"), Vec::new());
    for (case, hardened) in cases.iter().zip(hardened.into_iter().rev()) {
        step.update(case.name(case.short));
        let measured = hardened.and_then(|(builds, report)| time(case, &builds, &report));
        rows.push((*case, measured.map_err(|error| format!("{error:#}"))));
        results.set(Part::Channels, tables::section(&rows))?;
    }
    step.finish();
    Ok(())
}

fn time(case: &Case, builds: &Builds, report: &Report) -> Result<Measured> {
    let compared = builds.compare_results()?;
    let cost = |(target, _): &(&str, _)| Costs::of(&builds.time(target)?).context("no time passed");
    let costs = case.timed.iter().map(cost).collect::<Result<_>>()?;
    let timing = builds.test_timing()?;
    Ok(Measured { findings: findings(report, &builds.drift()?), compared, costs, timing })
}

/// A finding that drifted is open: there the build ran as the original does, and as cheaply.
fn findings(report: &Report, drift: &Drift) -> Findings {
    let has_drifted = |at: &Frame| {
        drift
            .modules
            .iter()
            .any(|it| it.path == at.module && it.deviations().any(|it| it == at.address))
    };
    let mut findings = Findings {
        rounds: report.leakage.rounds,
        is_masked: report.verification.verdict == Verdict::Protected,
        ..Findings::default()
    };
    for fate in report.leakage.findings.iter().filter(|it| it.finding.kind != FindingKind::Repeat) {
        findings.before += usize::from(fate.count_before > 0);
        let mut open = |why: &str| *findings.open.entry(why.into()).or_default() += 1;
        match fate.is_closed {
            false => open(&fate.detail),
            true if has_drifted(&fate.finding.at) => open("it drifted while it was measured"),
            true => findings.closed += 1,
        }
    }
    findings
}
