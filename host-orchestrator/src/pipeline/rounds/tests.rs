//! The order of rounds, with builds that only say what their hardened runs show.

use std::path::Path;

use cfx_formats::dependence::{Dependence, SecretBranch};
use cfx_formats::exposure::{Counts, Exposure, Exposures, Stack};
use cfx_formats::profile::ModuleProfile;
use cfx_formats::report::Comparison;

use super::*;
use crate::pipeline::stage::Baseline;
use crate::pipeline::verdict::findings;

/// A run with a secret branch at each of the addresses.
fn run(addresses: &[u64]) -> Observation {
    let branch = Dependence { branch: Some(SecretBranch::default()), ..Dependence::default() };
    let dependences = addresses.iter().map(|address| (*address, branch)).collect();
    let module = ModuleProfile { path: "/absent".into(), dependences, ..ModuleProfile::default() };
    let stack = Stack { innermost: None, counts: Counts { branches: 1, ..Counts::default() } };
    let exposure = |&address: &u64| Exposure {
        module: module.path.clone(),
        address,
        stacks: vec![stack],
        ..Exposure::default()
    };
    let sites = addresses.iter().map(exposure).collect();
    Observation {
        exposures: Exposures { sites, ..Exposures::default() },
        profile: Profile { cpu_features: Default::default(), modules: vec![module] },
        ..Observation::default()
    }
}

/// `shows` gets the number of branches that a build is to close, and gives nothing for a broken build.
/// Returns that number for each build.
fn builds(channels: Channels, branches: u64, shows: impl Fn(u64) -> Option<Vec<u64>>) -> Vec<u64> {
    let masking = Masking { channels, ..Masking::default() };
    builds_with(masking, branches, |count| shows(count).map(|addresses| run(&addresses)))
}

fn builds_with(
    masking: Masking,
    branches: u64,
    shows: impl Fn(u64) -> Option<Observation>,
) -> Vec<u64> {
    let (before, tolerance) = (run(&Vec::from_iter(1..=branches)), Tolerance::default());
    let root = Root::new(Path::new("/"), Path::new("/"));
    let (rounds, profile) = Rounds::begin(&root, &before, Vec::new(), masking, &tolerance).unwrap();
    let due = |it: &Profile| it.modules[0].to_close(Channels::ALL).len() as u64;
    let (mut known, mut baseline) = (Vec::new(), Baseline::default());
    baseline.observation = before;
    let finished = rounds.run(profile, |profile, _| {
        let count = due(profile);
        known.push(count);
        let after = shows(count);
        let verification = findings::verification(&baseline, after.as_ref(), Comparison::default());
        Ok((Store::default(), Checked { verification, after }))
    });
    let saved = due(&finished.unwrap().profile);
    assert_eq!(Some(&saved), known.last(), "the saved profile is that of the last build");
    known
}

#[test]
fn rounds_end_when_nothing_is_new_or_at_their_limit() {
    let endless = |known| Some(vec![known + 1]);
    assert_eq!(builds(Channels::ALL, 1, |known| Some(Vec::from_iter(known + 1..4))), [1, 3]);
    assert_eq!(builds(Channels::ALL, 1, |_| Some(vec![1])), [1]);
    assert_eq!(builds(Channels::ALL, 1, endless), [1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(builds(Channels::CIPHERTEXT_ONLY, 1, endless), [1]);
}

#[test]
fn a_better_round_is_built_again() {
    assert_eq!(builds(Channels::ALL, 1, |known| (known == 1).then(|| vec![2])), [1, 2, 1]);
    let worse = |known| Some(if known == 1 { vec![2] } else { vec![1, 2] });
    assert_eq!(builds(Channels::ALL, 1, worse), [1, 2, 1]);
}

#[test]
fn branches_are_given_up_if_they_break_the_build_or_spread_the_secret() {
    assert_eq!(builds(Channels::ALL, 2, |known| (known == 0).then(|| vec![1, 2])), [2, 0]);
    let spreads_above =
        |most| move |known| Some(Vec::from_iter(1..if known > most { 2000 } else { 9 }));
    assert_eq!(builds(Channels::ALL, 16, spreads_above(2)), [16, 2]);
    assert_eq!(builds(Channels::ALL, 16, spreads_above(0)), [16, 2, 0]);
}

#[test]
fn repeats_cost_a_channel() {
    let repeats_while_closed = |closed| {
        let mut after = run(if closed > 0 { &[] } else { &[1, 2] });
        after.repeats.repeating_stores = closed;
        Some(after)
    };
    let masking = Masking { channels: Channels::ALL, ..Masking::default() };
    assert_eq!(builds_with(masking, 2, repeats_while_closed), [2, 0]);
}
