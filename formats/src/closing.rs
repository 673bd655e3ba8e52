//! Which of the instructions that a secret steers the rewriter is to close, and what it did about them.

use serde::{Deserialize, Serialize};

use crate::dependence::{Dependence, Dependences};
use crate::finding::FindingKind;
use crate::profile::ModuleProfile;
use crate::settings::Channels;
use crate::tolerance::Pattern;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Closing {
    /// In the original file.
    pub address: u64,
    pub kind: DependenceKind,
    pub is_closed: bool,
    /// For a reader: how it was closed, or why it was not.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DependenceKind {
    Branch,
    Address,
    Latency,
}

impl DependenceKind {
    pub const ALL: [Self; 3] = [Self::Branch, Self::Address, Self::Latency];

    pub fn is_in(self, dependence: &Dependence) -> bool {
        match self {
            Self::Branch => dependence.branch.is_some(),
            Self::Address => dependence.access.is_some(),
            Self::Latency => dependence.slow_operands > 0,
        }
    }
}

/// Why a dependence is not to be closed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Spared {
    Public(Pattern),
    BelowThreshold,
    /// A branch that was linearized, and whose linearized run could not be finished.
    Abandoned,
    /// One of those whose closing made a great part of the program's data secret.
    Spreads,
    /// One of those with which the hardened program did not pass verification.
    FailsVerification,
}

impl ModuleProfile {
    /// What the rewriter is to close: the dependences that open one of `channels`, but for those spared.
    pub fn to_close(&self, channels: Channels) -> Dependences {
        let mut due = self.dependences.clone();
        due.retain(|&address, dependence| {
            let is_due = |kind: DependenceKind| {
                channels.contains(FindingKind::from(kind).channel())
                    && self.why_spared(address, kind).is_none()
            };
            dependence.branch.take_if(|_| !is_due(DependenceKind::Branch));
            dependence.access.take_if(|_| !is_due(DependenceKind::Address));
            if !is_due(DependenceKind::Latency) {
                dependence.slow_operands = 0;
            }
            DependenceKind::ALL.iter().any(|kind| kind.is_in(dependence))
        });
        due
    }

    pub fn why_spared(&self, address: u64, kind: DependenceKind) -> Option<&Spared> {
        self.spared.get(&address)?.get(&kind)
    }

    pub fn spare(&mut self, address: u64, kind: DependenceKind, reason: Option<Spared>) {
        let kinds = self.spared.entry(address).or_default();
        match reason {
            Some(reason) => kinds.insert(kind, reason),
            None => kinds.remove(&kind),
        };
        if kinds.is_empty() {
            self.spared.remove(&address);
        }
    }

    /// Comes before the dependences are merged. What either profile would close is closed, unless the
    /// other has found that it cannot be.
    pub(crate) fn merge_spared(&mut self, other: &Self) {
        for (&address, dependence) in &other.dependences {
            for kind in DependenceKind::ALL.into_iter().filter(|kind| kind.is_in(dependence)) {
                let is_ours_too = self.dependences.get(&address).is_some_and(|it| kind.is_in(it));
                let reason = match (self.why_spared(address, kind), other.why_spared(address, kind))
                {
                    (Some(Spared::Abandoned), _) | (_, Some(Spared::Abandoned)) => {
                        Some(&Spared::Abandoned)
                    }
                    (ours, theirs) if is_ours_too => theirs.and(ours),
                    (_, theirs) => theirs,
                };
                self.spare(address, kind, reason.cloned());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::DependenceKind::{Address, Branch};
    use super::*;

    fn profile(branches: &[(u64, Option<Spared>)]) -> ModuleProfile {
        let mut profile = ModuleProfile::default();
        let both = Dependence {
            branch: Some(Default::default()),
            access: Some(Default::default()),
            ..Dependence::default()
        };
        for (address, reason) in branches {
            profile.dependences.insert(*address, both);
            profile.spare(*address, Branch, reason.clone());
        }
        profile
    }

    #[test]
    fn the_rewriter_gets_what_is_asked_for_and_not_spared() {
        let profile = profile(&[(1, None), (2, Some(Spared::BelowThreshold))]);
        let due = |cache, timing, kind: DependenceKind| {
            let all = profile.to_close(Channels { cache, timing }).into_iter();
            Vec::from_iter(all.filter(|(_, it)| kind.is_in(it)).map(|(address, _)| address))
        };
        assert_eq!([due(false, true, Branch), due(false, true, Address)], [vec![1], vec![]]);
        assert_eq!([due(true, false, Branch), due(true, false, Address)], [vec![], vec![1, 2]]);
        assert!(profile.to_close(Channels::CIPHERTEXT_ONLY).is_empty());
    }

    #[test]
    fn a_branch_stays_spared_only_if_no_run_needs_it_closed() {
        let [small, abandoned] = [Spared::BelowThreshold, Spared::Abandoned].map(Some);
        let small = || small.clone();
        let mut ours = profile(&[(1, small()), (2, small()), (3, None), (4, None), (5, small())]);
        let theirs = [(1, small()), (2, None), (3, small()), (4, abandoned), (6, small())];
        ours.merge_spared(&profile(&theirs));
        assert_eq!(Vec::from_iter(ours.spared.into_keys()), [1, 4, 5, 6]);
    }
}
