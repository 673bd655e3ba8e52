//! Holds a report to what earlier ones have shown: the product, the chips, and each chip's floor.
//!
//! AMD's signature alone admits every chip ever made, and one whose keys have leaked can claim
//! anything. So the first report pins its product and its chip, and no chip may fall back to a state
//! that it has left.

use cfx_formats::attestation::{Check, Floor, Outcome, Pins};

use super::checks::{alternatives, judged};
use super::platform::{alias_check, mitigations, tcb_floor};
use super::{Evidence, Policy};
use crate::product::{ChipId, Product};
use crate::tcb::Tcb;

/// Starts the name of a host that a VLEK stands for.
pub const PROVIDER_PREFIX: &str = "provider:";

pub const CHIP_CHECK: &str = "pinned-chip";
pub const PRODUCT_CHECK: &str = "pinned-product";

/// A VLEK is the same on all of a provider's chips, among which guests move.
pub fn host_of(evidence: &Evidence) -> String {
    match evidence.key.chip_id() {
        Some(id) => ChipId(id).to_string(),
        None => format!("{PROVIDER_PREFIX}{}", evidence.key.provider().unwrap_or_default()),
    }
}

/// Takes `evidence` that [`super::verify`] has accepted under `policy`. Returns the pins from now on,
/// or the checks that failed. Without `pins`, this is the first report.
///
/// A guest that holds secrets already may have started before the floor rose. One that `is_new`
/// may not.
pub fn admit(
    pins: Option<&Pins>,
    evidence: &Evidence,
    policy: &Policy,
    is_new: bool,
) -> Result<Pins, Vec<Check>> {
    let (report, host) = (&evidence.report, host_of(evidence));
    let unknown = || vec![judged(PRODUCT_CHECK, false, "a known product", "none")];
    let product = evidence.key.product().ok_or_else(unknown)?;
    let (mut next, name) = (pins.cloned().unwrap_or_default(), product.to_string());

    // What the policy lists, the operator has chosen, and `verify` has checked.
    let mut checks = Vec::new();
    if policy.products.is_empty() && !next.products.is_empty() {
        let is_pinned = next.products.contains(&name);
        checks.push(judged(PRODUCT_CHECK, is_pinned, alternatives(&next.products), product));
    }
    if policy.chip_ids.is_empty() && pins.is_some() {
        let is_pinned = next.hosts.contains_key(&host);
        checks.push(judged(CHIP_CHECK, is_pinned, "one of the workload's hosts", &host));
    }
    let own = next.hosts.get(&host).cloned().flatten().filter(|floor| floor.product == name);
    let inherited = || lowest(&next, &name).filter(|_| policy.minimum_tcb.is_none());
    if let Some(floor) = own.or_else(inherited) {
        checks.extend(floor_checks(&floor, evidence, product, is_new));
    }
    checks.retain(|check| check.outcome == Outcome::Failed);
    if !checks.is_empty() {
        return Err(checks);
    }

    // The report has reached the chip's floor in every part, so this never lowers it.
    let floor = Floor {
        product: name.clone(),
        tcb: Tcb::decode(report.reported_tcb(), product).to_string(),
        alias_check: report.has_alias_check(),
        mitigations: report.current_mitigations(),
    };
    next.products.insert(name);
    next.hosts.insert(host, Some(floor));
    Ok(next)
}

fn floor_checks(floor: &Floor, evidence: &Evidence, product: Product, is_new: bool) -> Vec<Check> {
    let report = &evidence.report;
    let Ok(tcb) = floor.tcb.parse() else {
        return vec![judged("pinned-tcb", false, "a recorded floor", format!("{:?}", floor.tcb))];
    };
    let at_launch = if is_new { report.launch_mitigations() } else { u64::MAX };
    let applied = report.current_mitigations() & at_launch;
    vec![
        tcb_floor("pinned-tcb", Some(&tcb), report.reported_tcb(), product),
        tcb_floor("pinned-launch-tcb", is_new.then_some(&tcb), report.launch_tcb(), product),
        alias_check("pinned-alias-check", floor.alias_check, report),
        mitigations("pinned-mitigations", floor.mitigations, applied),
    ]
}

/// What every host of that product has reached.
fn lowest(pins: &Pins, product: &str) -> Option<Floor> {
    let floors = pins.hosts.values().flatten().filter(|floor| floor.product == product);
    floors.cloned().reduce(|one, other| {
        let tcb = match (one.tcb.parse::<Tcb>(), other.tcb.parse()) {
            (Ok(one), Ok(other)) => one.lowest(&other).to_string(),
            _ => String::new(),
        };
        Floor {
            tcb,
            alias_check: one.alias_check && other.alias_check,
            mitigations: one.mitigations & other.mitigations,
            ..one
        }
    })
}
