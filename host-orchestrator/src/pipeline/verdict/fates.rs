//! Says of each finding whether it is closed, and how, or why not.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use cfx_formats::closing::{Closing, Spared};
use cfx_formats::finding::{Bounds, Finding, FindingKind};
use cfx_formats::leakage::{Fate, Leakage};
use cfx_formats::profile::Profile;
use cfx_formats::report::{ModuleReport, OpenItem, OpenKind, Verdict};
use cfx_formats::settings::{Channel, Channels};
use cfx_formats::tolerance::Tolerance;

use crate::leaks::{self, Key, Survey, key};
use crate::pipeline::rounds::sparing;
use crate::symbols::Names;

const ABANDONED: &str = "its linearized run was abandoned: a path under it makes a system call, faults, \
    or reaches code that cannot run as a decoy";
const SPREADS: &str = "closing these findings made most of the program's data secret; mark those that \
    only parse with --public, so that the others can be closed";
const FAILS_VERIFICATION: &str = "with these findings closed, the program left secrets unmasked, differed or could not be watched";

pub struct Evidence<'a> {
    pub before: &'a Survey,
    pub after: Option<&'a Survey>,
    pub profile: &'a Profile,
    pub modules: &'a [ModuleReport],
    pub channels: Channels,
    pub verdict: Verdict,
}

impl Evidence<'_> {
    pub fn leakage(&self, names: &mut Names, tolerance: &Tolerance, rounds: u32) -> Leakage {
        let by_key = |survey: &'_ Survey| -> BTreeMap<Key, Finding> {
            survey.findings.iter().map(|finding| (key(finding), finding.clone())).collect()
        };
        let (mut before, mut after) = (by_key(self.before), self.after.map(by_key));
        let profiled = sparing::keys(self.profile);
        let is_public =
            |key: &&Key| matches!(sparing::spared(self.profile, key), Some(Spared::Public(_)));
        let keys: BTreeSet<Key> = (profiled.iter().filter(|key| !is_public(key)))
            .chain(before.keys())
            .chain(after.iter().flat_map(BTreeMap::keys))
            .cloned()
            .collect();
        names.look_up(keys.iter().map(|(place, _)| place));

        let mut findings = Vec::new();
        for key in keys {
            let (before, after) = (before.remove(&key), after.as_mut().map(|it| it.remove(&key)));
            let count = |finding: &Option<Finding>| finding.as_ref().map_or(0, |it| it.count);
            let (count_before, count_after) = (count(&before), after.as_ref().map(count));
            let judgement = self.judge(&key, count_after, profiled.contains(&key));
            let mut finding = before.or(after.flatten()).unwrap_or_else(|| unseen(&key, names));
            // `cfxctl audit` gives them all.
            finding.stacks.truncate(1);
            let (is_closed, detail) = (judgement.is_ok(), judgement.unwrap_or_else(|why| why));
            findings.push(Fate { finding, count_before, count_after, is_closed, detail });
        }
        let mut leakage = Leakage {
            tolerance: tolerance.clone(),
            rounds,
            closed_channels: Vec::new(),
            bits_before: self.before.bounds(),
            bits_after: self.after.map(Survey::bounds),
            scope: Bounds::SCOPE.into(),
            public_findings: self.before.public.len() as u64,
            findings,
        };
        let is_closed = |channel: &Channel| {
            self.channels.contains(*channel)
                && self.vouches_for(*channel)
                && leakage.of_channel(*channel).all(|fate| fate.is_closed)
        };
        leakage.closed_channels = Channel::ALL.into_iter().filter(is_closed).collect();
        leakage
    }

    fn vouches_for(&self, channel: Channel) -> bool {
        match self.verdict {
            Verdict::Protected => true,
            Verdict::Leaks => channel != Channel::Ciphertext,
            Verdict::NoSecret | Verdict::Differs | Verdict::Unobserved | Verdict::Reopened => false,
        }
    }

    /// How it was closed, or why it is open.
    fn judge(&self, key: &Key, after: Option<u64>, is_profiled: bool) -> Result<String, String> {
        let ((path, _), kind) = key;
        let open = |why: &str| Err(why.to_owned());
        if !self.channels.contains(kind.channel()) {
            return Err(format!("needs --channels {}", kind.channel()));
        }
        if !self.modules.iter().any(|module| module.path == *path) {
            let is_launcher = path.starts_with(crate::pipeline::rewrite::store::LAUNCHERS);
            return open(if is_launcher {
                "in cfx's runtime"
            } else {
                "its module is not hardened"
            });
        }
        let how = match (sparing::spared(self.profile, key), closing(self.modules, key)) {
            _ if *kind == FindingKind::Repeat => "masked",
            (Some(Spared::BelowThreshold), _) => return open("below the threshold"),
            (Some(Spared::Abandoned), _) => return open(ABANDONED),
            (Some(Spared::Spreads), _) => return open(SPREADS),
            (Some(Spared::FailsVerification), _) => return open(FAILS_VERIFICATION),
            (_, Some(Closing { is_closed: true, detail, .. })) => detail,
            (_, Some(Closing { detail, .. })) => return open(detail),
            (_, None) if is_profiled => return open("the rewriter has no way to close it"),
            (_, None) => return open("only the hardened program shows it, and no round closed it"),
        };
        match (after, kind) {
            (Some(0), _) => Ok(how.into()),
            (None, _) => open("the hardened program was not observed"),
            (_, FindingKind::Repeat) => open("it still repeats blocks"),
            (_, FindingKind::Branch) => open(ABANDONED),
            _ => Err(format!("the hardened program still shows it, in spite of this: {how}")),
        }
    }
}

pub fn closing<'a>(modules: &'a [ModuleReport], key: &Key) -> Option<&'a Closing> {
    let ((path, address), kind) = key;
    let closings = modules.iter().find(|module| module.path == *path)?.closings.iter();
    let its = closings.filter(|it| it.address == *address && FindingKind::from(it.kind) == *kind);
    its.min_by_key(|closing| closing.is_closed)
}

/// For what an earlier run or round put into the profile.
fn unseen((place, kind): &Key, names: &Names) -> Finding {
    let (outcomes, bits, stacks, fingerprint) = Default::default();
    Finding { kind: *kind, at: names.frame(place), count: 0, outcomes, bits, stacks, fingerprint }
}

/// One item for each module, kind and reason. Repeats have items of their own.
pub fn open_items(leakage: &Leakage, channels: Channels) -> Vec<OpenItem> {
    let mut groups = BTreeMap::<_, Vec<&Finding>>::new();
    for Fate { finding, is_closed, detail, .. } in &leakage.findings {
        if !is_closed && finding.kind != FindingKind::Repeat {
            let is_unasked = !channels.contains(finding.kind.channel());
            let group = (is_unasked, finding.kind, &finding.at.module, detail);
            groups.entry(group).or_default().push(finding);
        }
    }
    let item = |((_, kind, module, why), alike): ((_, _, &PathBuf, _), Vec<&Finding>)| {
        let first = &alike[0].at;
        let function = first.symbol.as_ref().map(|it| format!(" in {it}")).unwrap_or_default();
        let more = match alike.len() - 1 {
            0 => String::new(),
            others => format!(" and {others} more"),
        };
        let (module, address, noun) = (module.display(), first.address, leaks::noun(kind));
        OpenItem {
            kind: OpenKind::Dependence,
            detail: format!("{module}+{address:#x}{function}{more}: a {noun}; {why}"),
            addresses: alike.iter().map(|finding| finding.at.address).collect(),
        }
    };
    groups.into_iter().map(item).collect()
}
