//! Compiled rules and the queue of stores give the results of the interpreter alone.

use std::collections::BTreeMap;
use std::path::Path;

use cfx_abi::layout::SHADOW_BASE;
use cfx_analyzer::Subject;
use cfx_formats::profile::Site;

use crate::harness::{Run, Seen, build_with};

/// The loader and libc do what the random addresses of the stack and the libraries make them.
fn sites_of(seen: &Seen, program: &Path) -> BTreeMap<u64, Site> {
    let mut modules = seen.observation.profile.modules.iter();
    modules.find(|module| module.path == program).unwrap().sites.clone()
}

/// Returns the sums of the counts in the program.
fn compare(case: &str, subject: Subject) -> Site {
    let compiler = format!("cc -no-pie -DSHADOW_BASE={SHADOW_BASE} -l:libsodium.a -znow");
    let program = build_with("traffic", &compiler);
    let [expected, actual] = [true, false].map(|is_reference| {
        Run { subject, is_reference, ..Run::of_file(program.clone()) }.observe(&[case])
    });
    let [expected_sites, actual_sites] = [&expected, &actual].map(|seen| sites_of(seen, &program));
    for (address, site) in &expected_sites {
        assert_eq!(actual_sites.get(address), Some(site), "at {address:#x}");
    }
    assert_eq!(actual_sites.len(), expected_sites.len());
    assert_eq!(actual.profile().dependences, expected.profile().dependences);
    let [expected, actual] = [expected, actual].map(|seen| {
        let repeats = seen.observation.repeats;
        let mut sites: Vec<_> = (repeats.sites.iter())
            .filter(|site| site.module == program)
            .map(|site| (site.address, site.repeating_stores, site.unmasked_stores))
            .collect();
        sites.sort_by_key(|site| site.0);
        (sites, repeats.secret_stores, repeats.atomic_words)
    });
    assert_eq!(actual, expected);
    assert!(expected.0.iter().map(|site| site.1).sum::<u64>() > 1000);
    let mut sums = Site::default();
    expected_sites.values().for_each(|site| sums.merge(site));
    sums
}

#[test]
fn random_accesses_between_faults_forks_and_threads_are_counted_and_judged_alike() {
    for (case, subject) in [("random", Subject::Original), ("masked", Subject::Hardened)] {
        let sums = compare(case, subject);
        let counts = [sums.secret_loads, sums.secret_stores, sums.secret_overwrites, sums.splits32];
        assert!(counts.iter().all(|&count| count > 5000), "{sums:?}");
    }
}

#[test]
fn libsodium_is_counted_and_judged_alike() {
    assert!(compare("sodium", Subject::Original).secret_stores > 100_000);
}
