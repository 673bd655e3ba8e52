//! Compares what the hardened program gave with what the original gave.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use cfx_formats::report::Comparison;

use super::process::{Fingerprint, Finished};
use super::written_files::Watch;

/// All that one run gave.
pub struct Outcome {
    pub finished: Finished,
    pub files: BTreeMap<PathBuf, Fingerprint>,
}

/// `originals` are successful runs of the original, from before and after the hardened run: an output
/// that depends on the clock or on chance then differs between them too.
pub fn compare(originals: &[Outcome], hardened: &Outcome, watch: &Watch) -> Comparison {
    let mut comparison = Comparison::default();
    let ending = hardened.finished.ending;
    if !ending.is_success() {
        comparison.different.push(format!("exit status (the hardened program {ending})"));
        return comparison;
    }
    comparison.same.push("exit status".into());
    let mut judge = |name: String, output: &dyn Fn(&Outcome) -> Option<Fingerprint>| {
        let expected: BTreeSet<_> = originals.iter().map(output).collect();
        let list = match (expected.len(), expected.contains(&output(hardened))) {
            (1, true) => &mut comparison.same,
            (1, false) => &mut comparison.different,
            _ if output(hardened).is_none() && !expected.contains(&None) => {
                &mut comparison.different
            }
            _ => &mut comparison.not_comparable,
        };
        list.push(name);
    };
    judge("standard output".into(), &|outcome| Some(outcome.finished.stdout));
    judge("standard error".into(), &|outcome| Some(outcome.finished.stderr));
    let paths: BTreeSet<_> =
        originals.iter().chain([hardened]).flat_map(|outcome| outcome.files.keys()).collect();
    for path in paths {
        // A file that is neither named nor written by every run may be another process's.
        if watch.is_named(path) || originals.iter().all(|it| it.files.contains_key(path)) {
            judge(path.display().to_string(), &|outcome| outcome.files.get(path).copied());
        }
    }
    comparison
}
