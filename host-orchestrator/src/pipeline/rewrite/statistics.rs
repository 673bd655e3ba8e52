//! What the rewriter says of a module's stores, grouped for the report.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use cfx_formats::profile::ModuleProfile;
use cfx_formats::report::{FunctionReport, OpenItem, OpenKind};
use cfx_rewriter::OpenSite;

use crate::symbols::Names;

pub fn by_function(
    profile: &ModuleProfile,
    stores: &[u64],
    names: &mut Names,
) -> Vec<FunctionReport> {
    let places = Vec::from_iter(stores.iter().map(|address| (profile.path.clone(), *address)));
    names.look_up(&places);
    let mut functions = BTreeMap::new();
    for frame in places.iter().map(|place| names.frame(place)) {
        let new =
            || FunctionReport { name: frame.function_name(), secret_stores: 0, executions: 0 };
        let function = functions.entry(frame.function).or_insert_with(new);
        let executions = profile.sites.get(&frame.address).map_or(0, |site| site.executions);
        function.secret_stores += 1;
        function.executions = function.executions.saturating_add(executions);
    }
    let mut functions = Vec::from_iter(functions.into_values());
    functions.sort_by_key(|function| Reverse(function.secret_stores));
    functions
}

/// One item for each reason, so that a common reason does not bury a rare one.
pub fn unmasked_stores(module: &Path, mut sites: Vec<OpenSite>) -> Vec<OpenItem> {
    sites.sort_by_key(|site| (site.reason, site.address));
    let item = |alike: &[OpenSite]| {
        let (module, OpenSite { address, reason }) = (module.display(), alike[0]);
        let more = match alike.len() - 1 {
            0 => String::new(),
            others => format!(" and {others} more"),
        };
        let detail = format!("{module}+{address:#x}{more}: a secret in {reason}");
        let addresses = alike.iter().map(|site| site.address).collect();
        OpenItem { kind: OpenKind::UnmaskedStore, detail, addresses }
    };
    sites.chunk_by(|one, next| one.reason == next.reason).map(item).collect()
}
