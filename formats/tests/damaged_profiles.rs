//! Reads and merges profiles that seeded mutations have damaged.

#![cfg(test)]

use std::io::{self, Read};

use cfx_formats::document::{Document, DocumentError};
use cfx_formats::profile::{ModuleProfile, Profile, Site};
use fastrand::Rng;

const TOKENS: &str = r#"18446744073709551615 18446744073709551616 -1 1e999 0.5 null true [] {} [ { " \u0000 \ud800 , :"#;

fn sample(count: u64) -> Profile {
    let site = Site {
        executions: count,
        secret_loads: count,
        secret_stores: count,
        secret_overwrites: count,
        splits32: count,
        splits64: count,
    };
    let module = |path: &str| ModuleProfile {
        path: path.into(),
        sites: [(16, site), (u64::MAX, Site::default())].into(),
        ..ModuleProfile::default()
    };
    Profile { cpu_features: Default::default(), modules: vec![module("/a"), module("/b")] }
}

fn mutate(json: &mut Vec<u8>, rng: &mut Rng) {
    let start = rng.usize(..=json.len());
    let end = json.len().min(start + rng.usize(..40));
    let digits = json[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let token = rng.choice(TOKENS.split(' ').collect::<Vec<_>>()).unwrap().as_bytes();
    let (replaced, new) = match rng.u8(..8) {
        0 => (start..end, Vec::new()),
        1 => (start..start, json[start..end].repeat(rng.usize(..4))),
        2 => (start..end.min(start + 1), vec![rng.u8(..)]),
        3 => (start..start, token.repeat(rng.usize(..2000))),
        _ => (start..start + digits, if digits > 0 { token.into() } else { Vec::new() }),
    };
    json.splice(replaced, new);
}

fn read_mutants(seed: u64, count: usize) {
    let (mut rng, original) = (Rng::with_seed(seed), sample(1_000_000));
    let (json, mut accepted) = (original.to_json().unwrap(), 0);
    for _ in 0..count {
        let mut mutant = json.clone();
        (0..rng.u8(1..6)).for_each(|_| mutate(&mut mutant, &mut rng));
        let Ok(mut profile) = Profile::from_json(&mutant) else { continue };
        accepted += usize::from(profile != original);
        assert_eq!(Profile::from_json(&profile.to_json().unwrap()).unwrap(), profile);
        if profile.merge(&original).is_ok() {
            let merged = profile.modules.iter().find(|module| module.path == *"/a").unwrap();
            assert!(merged.sites[&16].executions >= 1_000_000, "a count wrapped");
        }
    }
    assert!((count / 200..count / 2).contains(&accepted), "{accepted} of {count}");
}

#[test]
fn a_damaged_profile_is_refused_or_usable() {
    read_mutants(1, 20_000);
}

#[test]
#[ignore = "takes a minute"]
fn soak_a_damaged_profile_is_refused_or_usable() {
    read_mutants(2, 3_000_000);
}

#[test]
fn merged_counts_saturate() {
    let mut profile = sample(u64::MAX - 1);
    profile.merge(&sample(2)).unwrap();
    assert_eq!(profile, sample(u64::MAX));
}

#[test]
fn endless_input_is_refused_at_the_limit() {
    let mut spaces = io::repeat(b' ').take(u64::MAX);
    let error = Profile::from_reader(&mut spaces).unwrap_err();
    assert!(matches!(error, DocumentError::TooLarge { .. }));
    assert_eq!(error.to_string(), "a profile may have at most 512 MiB");
    assert_eq!(u64::MAX - spaces.limit(), (512 << 20) + 1);
}
