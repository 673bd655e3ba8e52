//! Drift, for a person.

use std::cmp::Reverse;
use std::fmt::Write;

use cfx_formats::drift::{Drift, ModuleDrift};
use cfx_formats::profile::sha256_hex;
use indicatif::HumanCount;

use crate::symbols::Names;
use crate::system::root::Root;
use crate::terminal::counted;

/// One line for each function, the slowest first. Names come from `root`, as far as it still has the
/// same modules.
pub fn places(drift: &Drift, root: Option<&Root>) -> String {
    let mut lines = Vec::from_iter(drift.modules.iter().flat_map(|it| by_function(it, root)));
    lines.sort_by_key(|(instructions, _)| Reverse(*instructions));
    lines.into_iter().map(|(_, line)| line + "\n").collect()
}

fn by_function(module: &ModuleDrift, root: Option<&Root>) -> Vec<(u64, String)> {
    let places = Vec::from_iter(module.addresses.iter().map(|it| (module.path.clone(), *it)));
    let is_same =
        |root: &&Root| root.read(&module.path).is_ok_and(|it| sha256_hex(&it) == module.sha256);
    let mut names = root.filter(is_same).map(Names::new);
    names.iter_mut().for_each(|names| names.look_up(&places));
    let named = Vec::from_iter(places.iter().map(|place| {
        (names.as_ref().and_then(|names| names.frame(place).function_name()), place.1)
    }));
    let describe = |alike: &[(Option<String>, u64)]| {
        let (function, address) = &alike[0];
        let counts = alike.iter().filter_map(|(_, address)| module.instructions.get(address));
        let instructions = counts.copied().fold(0, u64::saturating_add);
        let mut line = format!("{}+{address:#x}", module.path.display());
        line.extend(function.iter().map(|name| format!(" in {name}")));
        line.extend((alike.len() > 1).then(|| format!(" and {} more", alike.len() - 1)));
        line.extend(
            (instructions > 0).then(|| format!(": {} instructions", HumanCount(instructions))),
        );
        (instructions, line)
    };
    named.chunk_by(|one, next| one.0.is_some() && one.0 == next.0).map(describe).collect()
}

pub fn totals(drift: &Drift) -> String {
    let mut sentences = String::new();
    if let instructions @ 1.. = drift.slow_instructions() {
        let _ = write!(
            sentences,
            "About {} instructions ran in slow code, which is as protected as the rest. ",
            HumanCount(instructions)
        );
    }
    if let count @ 1.. = drift.deviation_count() {
        let places = counted(count as u64, "place");
        let _ = write!(sentences, "At {places} a channel may have been open. ");
    }
    sentences.trim_end().into()
}
