//! From the places where unprofiled code loaded masked data, to the functions that may store it.
//!
//! An event names only a load, and the value goes on in registers: to the rest of that function, to
//! those that it calls, and back to its caller. A function that is reached through a pointer or in
//! another module raises an event of its own when it loads what these store.

use cfx_formats::profile::ModuleProfile;

use super::functions::Function;
use crate::code::{Listing, direct_target};

pub fn protect(listing: &Listing<'_>, profile: &ModuleProfile, functions: &mut [Function]) {
    if profile.drift.is_empty() {
        return;
    }
    let number = |address| listing.functions.containing(address);
    let mut pending: Vec<usize> = profile.drift.iter().map(|address| number(*address)).collect();
    pending.dedup();

    // A call that the analysis saw has told what it passes.
    let code = &listing.instructions.all[..listing.instructions.swept];
    let unprofiled = code.iter().filter(|branch| !profile.sites.contains_key(&branch.ip()));
    let mut calls: Vec<(usize, usize)> = unprofiled
        .filter_map(|branch| Some((number(branch.ip()), number(direct_target(branch)?))))
        .filter(|(caller, callee)| caller != callee)
        .collect();
    calls.sort_unstable();
    calls.dedup();

    for (caller, callee) in &calls {
        functions[*caller].handles_secrets |= pending.binary_search(callee).is_ok();
    }
    for drifted in &pending {
        functions[*drifted].follows_drift = true;
    }
    while let Some(caller) = pending.pop() {
        functions[caller].handles_secrets = true;
        functions[caller].may_get_drift = true;
        let first = calls.partition_point(|(other, _)| *other < caller);
        for (_, callee) in calls[first..].iter().take_while(|(other, _)| *other == caller) {
            let function = &mut functions[*callee];
            function.may_get_drift = true;
            // The search ends at profiled functions, or it would slow down all the hot code.
            if !function.is_profiled && !std::mem::replace(&mut function.follows_drift, true) {
                pending.push(*callee);
            }
        }
    }
}
