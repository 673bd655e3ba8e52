//! Hardens, analyses the result, and hardens again with what that showed, until nothing new comes.

mod learning;
pub(super) mod sparing;

use std::collections::BTreeSet;

use cfx_analyzer::Observation;
use cfx_formats::closing::DependenceKind::{self, Address, Branch};
use cfx_formats::leakage::Leakage;
use cfx_formats::profile::{MergeError, Profile};
use cfx_formats::report::{Verdict, Verification};
use cfx_formats::settings::{Channels, Masking};
use cfx_formats::tolerance::Tolerance;

use super::rewrite::store::Store;
use super::verdict::fates::Evidence;
use crate::leaks::Survey;
use crate::leaks::public::Marks;
use crate::symbols::Names;
use crate::system::root::Root;
use crate::terminal::counted;
use crate::terminal::failure::Failure;
use crate::terminal::progress;

const MOST_ROUNDS: u32 = 7;
/// A merged pointer, or a scan that stores, can make most of a program's data secret. Closing all that
/// follows from it slows the program a hundredfold, and does not end. That is taken to have happened when
/// the rounds have found more dependences than this, and than twice those of the original.
const MOST_LEARNED: usize = 400;
/// What is then given up, one step in each round: of these kinds, all but the busiest one in so many.
const RETREATS: [(&[DependenceKind], usize); 3] =
    [(&[Branch, Address], 8), (&[Branch], usize::MAX), (&[Address], usize::MAX)];

/// The verdict's severity and the open findings. Less is better.
type Faults = (u8, usize);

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
    /// How many dependences the profile began with.
    known: usize,
    retreats: usize,
    best: Option<(Faults, Profile)>,
    /// Whether any round's program behaved otherwise than the original.
    has_differed: bool,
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
        let known = sparing::keys(&profile).len();
        Ok((
            Self {
                masking,
                tolerance,
                names,
                marks,
                before,
                count: 0,
                known,
                retreats: 0,
                best: None,
                has_differed: false,
            },
            profile,
        ))
    }

    /// `build` rewrites from a profile, over the files of the last store if any, and verifies the result.
    pub fn run(
        mut self,
        profile: Profile,
        mut build: impl FnMut(&Profile, Option<&Store>) -> Result<(Store, Checked), Failure>,
    ) -> Result<Finished, Failure> {
        let mut round = self.converge(profile.clone(), None, &mut build)?;
        // Asking for more channels must not cost the protection that masking alone gives.
        let mut modest = profile;
        for kinds in [&[Branch][..], &DependenceKind::ALL] {
            let has_failed = self.best.as_ref().is_some_and(|((severity, _), _)| *severity > 0);
            if has_failed && sparing::give_up(&mut modest, self.masking.channels, kinds) {
                let left = if kinds.len() == 1 { "the branches" } else { "all but the stores" };
                progress::line(format_args!("No round passed verification; leaving {left} open"));
                round = self.converge(modest.clone(), Some(&round.store), &mut build)?;
            }
        }
        if let Some((_, best)) = self.best.take().filter(|(best, _)| *best < self.faults(&round)) {
            progress::line("An earlier round left less open; building that one again");
            round = self.play(best, Some(&round.store), &mut build)?;
        }
        let Round { profile, mut store, checked: Checked { mut verification, .. }, after } = round;
        store.name_functions(&mut self.names);
        verification.warnings.extend(self.marks.warnings());
        if self.has_differed && verification.verdict != Verdict::Differs {
            let warning =
                "a round that closed more did not behave like the original, and was dropped";
            verification.warnings.push(warning.into());
        }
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

    fn converge(
        &mut self,
        profile: Profile,
        last: Option<&Store>,
        build: &mut impl FnMut(&Profile, Option<&Store>) -> Result<(Store, Checked), Failure>,
    ) -> Result<Round, Failure> {
        let mut round = self.play(profile, last, build)?;
        loop {
            let (next, faults) = (self.improve(&mut round), self.faults(&round));
            if self.best.as_ref().is_none_or(|(best, _)| faults <= *best) {
                self.best = Some((faults, round.profile.clone()));
            }
            let Some(next) = next else { return Ok(round) };
            round = self.play(next, Some(&round.store), build)?;
        }
    }

    fn play(
        &mut self,
        profile: Profile,
        last: Option<&Store>,
        build: &mut impl FnMut(&Profile, Option<&Store>) -> Result<(Store, Checked), Failure>,
    ) -> Result<Round, Failure> {
        self.count += 1;
        let (store, checked) = build(&profile, last)?;
        self.has_differed |= checked.verification.verdict == Verdict::Differs;
        let after = checked.after.as_ref().map(|it| Survey::of(it, &mut self.names, &self.marks));
        Ok(Round { profile, store, checked, after })
    }

    /// The profile for another round, if one is called for. What is new and changes no file goes into
    /// this round's profile.
    fn improve(&mut self, round: &mut Round) -> Option<Profile> {
        let channels = self.masking.channels;
        let (hardened, after) = (&round.checked.after.as_ref()?.profile, round.after.as_ref()?);
        if channels == Channels::CIPHERTEXT_ONLY
            || round.checked.verification.verdict == Verdict::Differs
        {
            return None;
        }
        let (mut next, decided) = (round.profile.clone(), sparing::keys(&round.profile));
        learning::add_dependences(&mut next, hardened, channels);
        sparing::decide(&mut next, after, &decided, channels, self.tolerance.threshold);
        let new = sparing::keys(&next).len() - decided.len();
        let learned = decided.len() + new - self.known;
        let reason = if new > 0 && learned > MOST_LEARNED.max(2 * self.known) {
            next = self.retreat(&round.profile, after, &round.store)?;
            format!("the secret spread to {learned} more instructions; closing fewer")
        } else if !self.rewrite_alike(&next, &round.profile) {
            learning::add_sites(&mut next, hardened);
            match new {
                0 => "the hardened run showed more of a known dependence".into(),
                new => format!("the hardened run showed {}", counted(new as u64, "new dependence")),
            }
        } else {
            sparing::abandon(&mut next, after, &round.store.modules);
            if self.rewrite_alike(&next, &round.profile) {
                round.profile = next;
                return None;
            }
            "some branches did not stay linear, and are left as they were".into()
        };
        if self.count >= MOST_ROUNDS {
            progress::line(format_args!("Stopping after {} rounds: {reason}", self.count));
            return None;
        }
        progress::line(format_args!("Round {}: {reason}", self.count + 1));
        Some(next)
    }

    /// `profile` with less to close, if it has any.
    fn retreat(&mut self, profile: &Profile, after: &Survey, store: &Store) -> Option<Profile> {
        let mut next = profile.clone();
        sparing::abandon(&mut next, after, &store.modules);
        loop {
            let (kinds, one_in) = RETREATS.get(self.retreats)?;
            sparing::thin_out(&mut next, self.masking.channels, kinds, *one_in);
            self.retreats += 1;
            if !self.rewrite_alike(&next, profile) {
                return Some(next);
            }
        }
    }

    fn rewrite_alike(&self, one: &Profile, other: &Profile) -> bool {
        let channels = self.masking.channels;
        let mut pairs = one.modules.iter().zip(&other.modules);
        pairs.all(|(one, other)| one.to_close(channels) == other.to_close(channels))
    }

    fn faults(&self, round: &Round) -> Faults {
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
