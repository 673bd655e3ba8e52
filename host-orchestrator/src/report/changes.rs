//! How a report differs from the one before it.

use std::collections::{BTreeMap, BTreeSet};

use cfx_formats::report::{Changes, OpenItem, OpenKind, Report};

use super::summary;
use crate::terminal::counted;

pub fn changes(old: &Report, new: &Report) -> Changes {
    let (opened, closed) = (only_in(new, old, "now open"), only_in(old, new, "no longer open"));
    let differences = [headlines(old, new), modules(old, new), opened, closed].concat();
    Changes { since: old.created_at, differences }
}

fn headlines(old: &Report, new: &Report) -> Vec<String> {
    let facts = |report: &Report| {
        [
            ("the verdict is", summary::headline(report)),
            ("the image is", report.images.iter().map(|it| it.original_id.as_str()).collect()),
            ("the masking is", summary::masks(&report.masking)),
            ("the channels are", summary::channels(&report.masking)),
            ("verification is", if report.simulated { "simulated" } else { "real" }.into()),
            ("cfx's version is", report.cfx_version.clone()),
        ]
    };
    let changed = facts(old).into_iter().zip(facts(new)).filter(|(old, new)| old != new);
    changed.map(|((label, old), (_, new))| format!("{label} now {new} (before: {old})")).collect()
}

fn modules(old: &Report, new: &Report) -> Vec<String> {
    let mut old = BTreeMap::from_iter(old.modules.iter().map(|module| (&module.path, module)));
    let mut lines = Vec::new();
    for module in &new.modules {
        let (path, stores) = (module.path.display(), counted(module.secret_stores, "secret store"));
        let Some(before) = old.remove(&module.path) else {
            lines.push(format!("{path} is new, with {stores}"));
            continue;
        };
        if before.sha256 != module.sha256 {
            lines.push(format!("{path} is another version"));
        }
        if before.secret_stores != module.secret_stores {
            lines.push(format!("{path} has {stores}, and had {}", before.secret_stores));
        }
    }
    lines.extend(old.into_keys().map(|path| format!("{} is gone", path.display())));
    lines
}

fn only_in(these: &Report, others: &Report, label: &str) -> Vec<String> {
    let others = BTreeSet::from_iter(others.open.iter().map(identity));
    let only = these.open.iter().filter(|item| !others.contains(&identity(item)));
    only.map(|item| format!("{label}: {}", item.detail)).collect()
}

/// An item without its counts, which vary from run to run.
fn identity(item: &OpenItem) -> (OpenKind, Vec<&str>) {
    let is_count = |word: &&str| word.trim_start_matches('(').parse::<u64>().is_ok();
    let words = item.detail.split(' ').filter(|word| !is_count(word));
    (item.kind, words.map(|word| word.trim_end_matches([',', 's'])).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_do_not_make_an_item_new_but_places_do() {
        let item = |detail| OpenKind::Boundary.item(detail);
        let [one, many] = ["1 store (0 repeating) at a+0x10", "25 stores (3 repeating) at a+0x10"];
        assert_eq!(identity(&item(one)), identity(&item(many)));
        assert_ne!(identity(&item(one)), identity(&item("1 store (0 repeating) at a+0x20")));
    }
}
