//! Whether a run passes, given its baseline and its threshold.

use std::collections::BTreeSet;

use cfx_formats::audit::{Audit, Audited, BaselineComparison};
use cfx_formats::finding::{Bounds, Finding, FindingKind};
use cfx_formats::settings::Channel;
use cfx_formats::tolerance::Tolerance;

use crate::leaks::bounds::Tally;
use crate::leaks::{Survey, fingerprint};

pub fn judge(
    subject: String,
    survey: Survey,
    channels: Vec<Channel>,
    tolerance: Tolerance,
    baseline: Option<&Audit>,
) -> Audit {
    let Survey { mut findings, public, secret_bits } = survey;
    let is_wanted = |kind: FindingKind| channels.contains(&kind.channel());
    // An observer sees the findings that were not asked for too.
    let bits = Tally::of(&findings).bounds(secret_bits);
    findings.retain(|finding| is_wanted(finding.kind));
    let known = baseline.iter().flat_map(|it| &it.findings).map(|it| &it.finding);
    let known = known.filter(|finding| is_wanted(finding.kind));
    // Which stores of a function repeat changes with the alignment of the stack, from run to run.
    let repeating = known.clone().filter(|finding| finding.kind == FindingKind::Repeat);
    let repeating = BTreeSet::from_iter(repeating.filter_map(|it| fingerprint::function(&it.at)));
    let known = BTreeSet::from_iter(known.map(|finding| &finding.fingerprint));
    let is_known = |finding: &Finding| {
        known.contains(&finding.fingerprint)
            || finding.kind == FindingKind::Repeat
                && fingerprint::function(&finding.at).is_some_and(|it| repeating.contains(&it))
    };

    let new = Vec::from_iter(findings.iter().filter(|finding| !is_known(finding)));
    let new_bits = Tally::of(new.iter().copied()).bounds(secret_bits);
    let present = BTreeSet::from_iter(findings.iter().map(|finding| &finding.fingerprint));
    let absent = known.difference(&present).copied().cloned().collect();
    Audit {
        subject,
        is_hardened: false,
        passed: new.is_empty() || tolerance.threshold.admits(new_bits.all),
        secret_bits,
        bits,
        scope: Bounds::SCOPE.into(),
        baseline: baseline.map(|_| BaselineComparison { new_bits, absent }),
        public_findings: public.keys().filter(|(_, kind)| is_wanted(*kind)).count() as u64,
        warnings: Vec::new(),
        findings: (findings.into_iter())
            .map(|finding| Audited { in_baseline: is_known(&finding), finding })
            .collect(),
        channels,
        tolerance,
    }
}
