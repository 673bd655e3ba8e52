//! Adds to a profile what only the hardened program shows.
//!
//! Linearizing turns a secret branch into secret data, so the hardened run has secret stores, branches
//! and addresses that the original has not. Decoy paths also run code that the original did not.

use cfx_formats::closing::DependenceKind;
use cfx_formats::dependence::Dependence;
use cfx_formats::profile::{ModuleProfile, Profile};
use cfx_formats::settings::Channels;

pub fn add_dependences(profile: &mut Profile, hardened: &Profile, channels: Channels) {
    for (module, seen) in pairs(profile, hardened) {
        for (address, dependence) in &seen.dependences {
            let was_to_close =
                channels.cache && module.why_spared(*address, DependenceKind::Address).is_none();
            let known = module.dependences.entry(*address).or_default();
            add_dependence(known, dependence, was_to_close);
        }
    }
}

/// `hardened` is in the terms of the original files. These only make the next build faster, so they are no
/// reason for one.
pub fn add_sites(profile: &mut Profile, hardened: &Profile) {
    for (module, seen) in pairs(profile, hardened) {
        for (address, site) in &seen.sites {
            let known = module.sites.entry(*address).or_default();
            known.merge(site);
            let counts = [known.secret_loads, known.secret_stores, known.splits64];
            known.executions = counts.into_iter().fold(known.executions, u64::max).max(1);
        }
    }
}

fn pairs<'a>(
    profile: &'a mut Profile,
    hardened: &'a Profile,
) -> impl Iterator<Item = (&'a mut ModuleProfile, &'a ModuleProfile)> {
    profile.modules.iter_mut().filter_map(|module| {
        let seen = hardened.modules.iter().find(|seen| seen.path == module.path)?;
        Some((module, seen))
    })
}

fn add_dependence(known: &mut Dependence, seen: &Dependence, access_was_to_close: bool) {
    known.branch = known.branch.or(seen.branch);
    if known.slow_operands == 0 {
        known.slow_operands = seen.slow_operands;
    }
    known.access = known.access.or(seen.access);
    // A table's base may have become secret beside its index.
    if let (Some(known), Some(seen)) = (&mut known.access, seen.access)
        && access_was_to_close
        && seen.secret_registers & !known.secret_registers != 0
        && seen.secret_registers & known.secret_registers == known.secret_registers
        && seen.extent != Default::default()
    {
        *known = seen;
    }
}
