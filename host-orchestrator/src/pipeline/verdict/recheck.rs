//! Holds a new run of a hardened program against what its report calls closed.

use std::collections::BTreeMap;

use cfx_formats::finding::FindingKind;
use cfx_formats::report::{Report, Verdict, Verification};
use cfx_formats::settings::Channels;

use crate::leaks::public::Marks;
use crate::leaks::{Survey, key};
use crate::pipeline::rounds::Checked;
use crate::symbols::Names;
use crate::system::root::Root;

/// `root` has the original files.
pub fn against(report: &Report, root: &Root, checked: Checked) -> Verification {
    let Checked { mut verification, after } = checked;
    let (channels, leakage) = (report.masking.channels, &report.leakage);
    let Some(after) = after.filter(|_| channels != Channels::CIPHERTEXT_ONLY) else {
        return verification;
    };
    let survey = Survey::of(&after, &mut Names::new(root), &Marks::new(&leakage.tolerance.public));
    let is_closed: BTreeMap<_, _> =
        leakage.findings.iter().map(|fate| (key(&fate.finding), fate.is_closed)).collect();
    let asked = survey.findings.into_iter().filter(|finding| {
        finding.kind != FindingKind::Repeat && channels.contains(finding.kind.channel())
    });
    (verification.reopened, verification.still_open) = asked.partition(|finding| {
        leakage.closed_channels.contains(&finding.kind.channel())
            || is_closed.get(&key(finding)) == Some(&true)
    });
    if !verification.reopened.is_empty()
        && matches!(verification.verdict, Verdict::Protected | Verdict::NoSecret)
    {
        verification.verdict = Verdict::Reopened;
    }
    verification
}
