//! Chooses the dependences that the rewriter is not to close, and records them in the profile.

use std::collections::BTreeSet;

use cfx_formats::closing::{DependenceKind, Spared};
use cfx_formats::finding::{Finding, FindingKind};
use cfx_formats::profile::{ModuleProfile, Profile};
use cfx_formats::report::ModuleReport;
use cfx_formats::settings::Channels;
use cfx_formats::tolerance::{Threshold, Tolerance};

use crate::leaks::bounds::Tally;
use crate::leaks::{Key, Survey, key};

pub fn dependence_kind(kind: FindingKind) -> Option<DependenceKind> {
    DependenceKind::ALL.into_iter().find(|dependence| FindingKind::from(*dependence) == kind)
}

pub fn spared<'a>(profile: &'a Profile, ((path, address), kind): &Key) -> Option<&'a Spared> {
    let module = profile.modules.iter().find(|module| module.path == *path)?;
    module.why_spared(*address, dependence_kind(*kind)?)
}

pub fn keys(profile: &Profile) -> BTreeSet<Key> {
    let of_module = |module: &ModuleProfile| {
        let all = module.dependences.iter().flat_map(|(address, dependence)| {
            let kinds = DependenceKind::ALL.into_iter().filter(|kind| kind.is_in(dependence));
            kinds.map(|kind| ((module.path.clone(), *address), kind.into()))
        });
        Vec::from_iter(all)
    };
    profile.modules.iter().flat_map(of_module).collect()
}

/// Decides on the findings of one run that are not `decided`, and takes back a public mark that this
/// run contradicts.
///
/// The threshold holds for all that is left together, or a key could leak whole through many small
/// findings. The smallest are left first.
pub fn decide(
    profile: &mut Profile,
    survey: &Survey,
    decided: &BTreeSet<Key>,
    channels: Channels,
    threshold: Threshold,
) {
    for (key, pattern) in survey.public.iter().filter(|(key, _)| !decided.contains(*key)) {
        set(profile, key, Some(Spared::Public(pattern.clone())));
    }
    let (mut left, mut candidates) = (Tally::default(), Vec::<&Finding>::new());
    for finding in survey.findings.iter().filter(|it| it.kind != FindingKind::Repeat) {
        let key = key(finding);
        match spared(profile, &key) {
            Some(Spared::Public(_)) => set(profile, &key, None),
            Some(Spared::BelowThreshold) => left = left.with(finding),
            _ if decided.contains(&key) || !channels.contains(finding.kind.channel()) => {}
            _ => candidates.push(finding),
        }
    }
    candidates.sort_by(|one, other| one.bits.all.total_cmp(&other.bits.all));
    for finding in candidates {
        left = left.with(finding);
        if !threshold.admits(left.bounds(survey.secret_bits).all) {
            break;
        }
        set(profile, &key(finding), Some(Spared::BelowThreshold));
    }
}

/// The branches that the rewriter has closed and that `after` shows all the same.
pub fn abandon(profile: &mut Profile, after: &Survey, modules: &[ModuleReport]) {
    for finding in after.findings.iter().filter(|finding| finding.kind == FindingKind::Branch) {
        let key = key(finding);
        if crate::pipeline::verdict::fates::closing(modules, &key)
            .is_some_and(|closing| closing.is_closed)
        {
            set(profile, &key, Some(Spared::Abandoned));
        }
    }
}

/// The dependences that the rewriter is to close, with their executions.
fn due(profile: &Profile, channels: Channels, kind: DependenceKind) -> Vec<(u64, Key)> {
    let mut due = Vec::new();
    for module in &profile.modules {
        let dependences = module.to_close(channels).into_iter();
        due.extend(dependences.filter(|(_, it)| kind.is_in(it)).map(|(address, dependence)| {
            let executions = match kind {
                DependenceKind::Branch => dependence.branch.map_or(0, |it| it.executions),
                DependenceKind::Address => dependence.access.map_or(0, |it| it.executions),
                DependenceKind::Latency => dependence.slow_operands,
            };
            (executions, ((module.path.clone(), address), kind.into()))
        }));
    }
    due
}

/// Gives up all but the busiest, of which one in `one_in` stays. The loops of a cipher run more often
/// than the tests of a parser do.
pub fn thin_out(
    profile: &mut Profile,
    channels: Channels,
    kinds: &[DependenceKind],
    one_in: usize,
) {
    let mut all = Vec::from_iter(kinds.iter().flat_map(|kind| due(profile, channels, *kind)));
    all.sort();
    for (_, key) in &all[..all.len() - all.len() / one_in] {
        set(profile, key, Some(Spared::Spreads));
    }
}

/// Whether there was anything to give up.
pub fn give_up(profile: &mut Profile, channels: Channels, kinds: &[DependenceKind]) -> bool {
    let all = Vec::from_iter(kinds.iter().flat_map(|kind| due(profile, channels, *kind)));
    all.iter().for_each(|(_, key)| set(profile, key, Some(Spared::FailsVerification)));
    !all.is_empty()
}

/// An earlier profile's marks hold as long as their pattern is given. Its threshold is not known, so
/// only `current` can leave something below one. What failed is tried again, if `current` reaches it.
pub fn keep_what_holds(earlier: &mut Profile, current: &Profile, tolerance: &Tolerance) {
    let reached = keys(current);
    for module in &mut earlier.modules {
        for (address, kinds) in &mut module.spared {
            kinds.retain(|kind, reason| {
                let key = ((module.path.clone(), *address), (*kind).into());
                match reason {
                    Spared::Public(pattern) => tolerance.public.contains(pattern),
                    Spared::BelowThreshold => spared(current, &key).is_some(),
                    Spared::Abandoned | Spared::Spreads | Spared::FailsVerification => {
                        !reached.contains(&key)
                    }
                }
            });
        }
        module.spared.retain(|_, kinds| !kinds.is_empty());
    }
}

fn set(profile: &mut Profile, ((path, address), kind): &Key, reason: Option<Spared>) {
    let module = profile.modules.iter_mut().find(|module| module.path == *path);
    if let Some((module, kind)) = module.zip(dependence_kind(*kind)) {
        module.spare(*address, kind, reason);
    }
}
