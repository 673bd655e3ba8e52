//! Hardens, analyses the result, and hardens again with what that showed, until nothing new comes.

use std::collections::BTreeSet;

use cfx_analyzer::Observation;
use cfx_formats::leakage::Leakage;
use cfx_formats::profile::{MergeError, Profile};
use cfx_formats::report::{Verdict, Verification};
use cfx_formats::settings::{Channels, Masking};
use cfx_formats::tolerance::Tolerance;

use super::fates::Evidence;
use super::findings::counted;
use super::root::Root;
use super::store::Store;
use super::{learning, sparing};
use crate::failure::Failure;
use crate::leaks::Survey;
use crate::leaks::public::Marks;
use crate::progress;
use crate::symbols::Names;

const MOST_ROUNDS: u32 = 7;

/// One verification, and the hardened run that it watched, in the terms of the original files.
pub struct Checked {
    pub verification: Verification,
    pub after: Option<Observation>,
}

/// The build whose files were written last.
pub struct Finished {
    /// Rewriting from it gives these files again.
    pub profile: Profile,
    pub store: Store,
    pub verification: Verification,
    pub leakage: Leakage,
}

pub struct Rounds<'a> {
    masking: Masking,
    tolerance: &'a Tolerance,
    names: Names,
    marks: Marks,
    before: Survey,
    count: u32,
}

struct Round {
    profile: Profile,
    store: Store,
    checked: Checked,
    after: Option<Survey>,
}

impl<'a> Rounds<'a> {
    /// Also returns the profile to start from: that of `before`, with those of `earlier` runs.
    pub fn begin(
        root: &Root,
        before: &Observation,
        earlier: Vec<Profile>,
        masking: Masking,
        tolerance: &'a Tolerance,
    ) -> Result<(Self, Profile), MergeError> {
        let (mut names, marks) = (Names::new(root), Marks::new(&tolerance.public));
        let (mut profile, before) =
            (before.profile.clone(), Survey::of(before, &mut names, &marks));
        let (channels, threshold) = (masking.channels, tolerance.threshold);
        sparing::decide(&mut profile, &before, &BTreeSet::new(), channels, threshold);
        for mut other in earlier {
            sparing::keep_what_holds(&mut other, &profile, tolerance);
            profile.merge(&other)?;
        }
        Ok((Self { masking, tolerance, names, marks, before, count: 0 }, profile))
    }

    /// `build` rewrites from a profile, over the files of the last store if any, and verifies the result.
    pub fn run(
        mut self,
        profile: Profile,
        mut build: impl FnMut(&Profile, Option<&Store>) -> Result<(Store, Checked), Failure>,
    ) -> Result<Finished, Failure> {
        let mut round = self.play(profile, None, &mut build)?;
        let mut best = (self.faults(&round), round.profile.clone());
        while let Some(next) = self.improve(&mut round) {
            round = self.play(next, Some(&round.store), &mut build)?;
            if self.faults(&round) <= best.0 {
                best = (self.faults(&round), round.profile.clone());
            }
        }
        if best.0 < self.faults(&round) {
            progress::line("An earlier round left less open; building that one again");
            round = self.play(best.1, Some(&round.store), &mut build)?;
        }
        let Round { profile, store, checked: Checked { mut verification, .. }, after } = round;
        verification.warnings.extend(self.marks.warnings());
        let evidence = Evidence {
            before: &self.before,
            after: after.as_ref(),
            profile: &profile,
            modules: &store.modules,
            channels: self.masking.channels,
            verdict: verification.verdict,
        };
        let leakage = evidence.leakage(&mut self.names, self.tolerance, self.count);
        Ok(Finished { profile, store, verification, leakage })
    }

    fn play(
        &mut self,
        profile: Profile,
        last: Option<&Store>,
        build: &mut impl FnMut(&Profile, Option<&Store>) -> Result<(Store, Checked), Failure>,
    ) -> Result<Round, Failure> {
        self.count += 1;
        let (store, checked) = build(&profile, last)?;
        let after = checked.after.as_ref().map(|it| Survey::of(it, &mut self.names, &self.marks));
        Ok(Round { profile, store, checked, after })
    }

    /// The profile for another round, if one is called for. What is new and changes no file goes into
    /// this round's profile.
    fn improve(&self, round: &mut Round) -> Option<Profile> {
        let channels = self.masking.channels;
        let (hardened, after) = (&round.checked.after.as_ref()?.profile, round.after.as_ref()?);
        if channels == Channels::CIPHERTEXT_ONLY
            || round.checked.verification.verdict == Verdict::Differs
        {
            return None;
        }
        let (mut next, decided) = (round.profile.clone(), sparing::keys(&round.profile));
        learning::add_stores_and_dependences(&mut next, hardened, &self.masking);
        sparing::decide(&mut next, after, &decided, channels, self.tolerance.threshold);
        let rewrites_alike = |next: &Profile| {
            let mut pairs = next.modules.iter().zip(&round.profile.modules);
            pairs.all(|(next, last)| next.to_close(channels) == last.to_close(channels))
        };
        let reason = if rewrites_alike(&next) {
            sparing::abandon(&mut next, after, &round.store.modules);
            if rewrites_alike(&next) {
                round.profile = next;
                return None;
            }
            "some branches did not stay linear, and are left as they were".into()
        } else {
            let sites = next.modules.iter().zip(&round.profile.modules).map(|(next, last)| {
                next.sites.iter().filter(|(at, site)| last.sites.get(at) != Some(site)).count()
            });
            let dependences = sparing::keys(&next).len() - decided.len();
            format!(
                "the hardened run showed {}, and secrets in {}",
                counted(dependences as u64, "new dependence"),
                counted(sites.sum::<usize>() as u64, "more instruction")
            )
        };
        if self.count >= MOST_ROUNDS {
            progress::line(format_args!("Stopping after {MOST_ROUNDS} rounds, although {reason}"));
            return None;
        }
        progress::line(format_args!("Round {}: {reason}", self.count + 1));
        learning::add_loads(&mut next, hardened);
        Some(next)
    }

    /// Less is better.
    fn faults(&self, round: &Round) -> (u8, usize) {
        let severity = match round.checked.verification.verdict {
            Verdict::Protected | Verdict::NoSecret => 0,
            Verdict::Leaks | Verdict::Reopened => 1,
            Verdict::Unobserved => 2,
            Verdict::Differs => 3,
        };
        let findings = round.after.iter().flat_map(|after| &after.findings);
        (severity, findings.filter(|it| self.masking.channels.contains(it.kind.channel())).count())
    }
}

#[cfg(test)]
mod tests;
