//! The streams and files that a run on this machine gave, and how they compare with the original's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use cfx_formats::report::Comparison;

use super::files::written_files::Watch;
use super::running::capture::Fingerprint;
use super::running::pass::{Problem, Witnessed};
use crate::pipeline::outputs;

/// All that one successful run gave.
pub struct Outcome {
    pub witnessed: Witnessed,
    pub files: BTreeMap<PathBuf, Fingerprint>,
}

pub type Attempt = Result<Outcome, Problem>;

/// `originals` are successful runs of the original, from before and after the hardened run: an output
/// that depends on the clock or on chance then differs between them too.
pub fn compare(originals: &[Outcome], hardened: &Attempt, watch: &Watch) -> Comparison {
    let mut comparison = Comparison::default();
    let hardened = match hardened {
        Ok(outcome) => outcome,
        Err(Problem { ending, .. }) => {
            comparison.different.push(format!("exit status (the hardened program {ending})"));
            return comparison;
        }
    };
    let has_results = originals.iter().any(|it| it.witnessed.has_results);
    let statuses = if has_results { "exit status" } else { "the exit status of each exercise" };
    comparison.same.push(statuses.into());
    let mut judge = |name: String, output: &dyn Fn(&Outcome) -> Option<Fingerprint>| {
        let expected: Vec<_> = originals.iter().map(output).collect();
        outputs::judge(&mut comparison, name, &expected, &[output(hardened)]);
    };
    for (name, _) in originals.iter().take(1).flat_map(|first| &first.witnessed.outputs) {
        judge(name.clone(), &|outcome| {
            outcome.witnessed.outputs.iter().find(|it| it.0 == *name).map(|it| it.1)
        });
    }
    let paths: BTreeSet<_> =
        originals.iter().chain([hardened]).flat_map(|outcome| outcome.files.keys()).collect();
    for path in paths.into_iter().filter(|_| has_results) {
        // A file that is neither named nor written by every run may be another process's.
        if watch.is_named(path) || originals.iter().all(|it| it.files.contains_key(path)) {
            judge(path.display().to_string(), &|outcome| outcome.files.get(path).copied());
        }
    }
    comparison
}
