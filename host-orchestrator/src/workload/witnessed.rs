//! The statuses and digests that a pass in a staging guest gave, and how they compare with the original's.

use cfx_formats::agent::Outcome;
use cfx_formats::report::Comparison;

use crate::pipeline::outputs;

/// One exit status or output of a pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Witnessed {
    pub name: String,
    /// Absent if it means nothing, as when the workload says that it varies.
    pub value: Option<String>,
}

impl Witnessed {
    pub fn status(of: &str, status: i32) -> Self {
        Self { name: format!("the exit status of {of}"), value: Some(status.to_string()) }
    }

    pub fn both(of: &str, outcome: Outcome) -> [Self; 2] {
        let output =
            Self { name: format!("the output of {of}"), value: Some(outcome.stdout_sha256) };
        [Self::status(of, outcome.status), output]
    }

    pub fn waived(self) -> Self {
        Self { value: None, ..self }
    }
}

pub fn compare(original: &[&[Witnessed]], hardened: &[&[Witnessed]]) -> Comparison {
    let mut comparison = Comparison::default();
    for Witnessed { name, .. } in original.first().copied().unwrap_or_default() {
        // A pass that waives the value has no say.
        let values = |passes: &[&[Witnessed]]| -> Vec<_> {
            let found = passes.iter().map(|pass| pass.iter().find(|it| it.name == *name));
            found.filter_map(|it| it.map_or(Some(None), |it| it.value.clone().map(Some))).collect()
        };
        outputs::judge(&mut comparison, name.clone(), &values(original), &values(hardened));
    }
    comparison
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_in_either_hardened_pass_counts_unless_the_original_varies() {
        let pass = |statuses: [i32; 4]| {
            let named = ["a", "b", "c", "d"].into_iter().zip(statuses);
            let waived = Witnessed::status("e", 0).waived();
            named.map(|(of, status)| Witnessed::status(of, status)).chain([waived]).collect()
        };
        let [plain, analysed, hardened, verified]: [Vec<_>; 4] =
            [[0, 0, 0, 0], [0, 1, 0, 0], [0, 2, 1, 0], [0, 3, 0, 1]].map(pass);
        let comparison = compare(&[&plain, &analysed], &[&hardened, &verified]);
        let letters =
            |names: &[String]| names.iter().flat_map(|it| it.chars().last()).collect::<String>();
        assert_eq!(letters(&comparison.same), "a");
        assert_eq!(letters(&comparison.not_comparable), "be");
        assert_eq!(letters(&comparison.different), "cd");
    }

    #[test]
    fn a_value_that_one_pass_waives_is_judged_by_the_other() {
        let [zero, one] = [0, 1].map(|status| [Witnessed::status("a", status)]);
        let waived = zero.clone().map(Witnessed::waived);
        assert_eq!(compare(&[&zero, &waived], &[&zero, &waived]).same.len(), 1);
        assert_eq!(compare(&[&zero, &waived], &[&one, &waived]).different.len(), 1);
    }
}
