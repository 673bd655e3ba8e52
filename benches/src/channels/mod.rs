//! What closing the cache and timing channels costs, and whether time still shows the secret.

mod builds;
mod catalog;
mod tables;
mod welch;

use anyhow::{Context, Result};
use cfx_formats::finding::FindingKind;
use cfx_formats::report::{Report, Verdict};
use cfxctl::progress::Step;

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
        let findings = findings(&builds.harden()?);
        step.update(case.name(case.short));
        Ok((builds, findings))
    });
    workshop.settle()?;
    step.finish();

    let (step, mut rows) = (Step::start("Timing the closed programs"), Vec::new());
    for (case, hardened) in cases.iter().zip(hardened.into_iter().rev()) {
        step.update(case.name(case.short));
        let measured = hardened.and_then(|(builds, findings)| time(case, &builds, findings));
        rows.push((*case, measured.map_err(|error| format!("{error:#}"))));
        results.set(Part::Channels, tables::section(&rows))?;
    }
    step.finish();
    Ok(())
}

fn time(case: &Case, builds: &Builds, findings: Findings) -> Result<Measured> {
    let cost = |(target, _): &(&str, _)| Costs::of(&builds.time(target)?).context("no time passed");
    let costs = case.timed.iter().map(cost).collect::<Result<_>>()?;
    let (samples, t) = builds.test_timing()?;
    Ok(Measured { findings, costs, samples, t })
}

fn findings(report: &Report) -> Findings {
    let fates = report.leakage.findings.iter().filter(|it| it.finding.kind != FindingKind::Repeat);
    let mut findings = Findings {
        before: fates.clone().filter(|fate| fate.count_before > 0).count(),
        closed: fates.clone().filter(|fate| fate.is_closed).count(),
        rounds: report.leakage.rounds,
        is_masked: report.verification.verdict == Verdict::Protected,
        ..Findings::default()
    };
    for fate in fates.filter(|fate| !fate.is_closed) {
        *findings.open.entry(fate.detail.clone()).or_default() += 1;
    }
    findings
}
