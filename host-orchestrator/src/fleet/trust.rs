//! Decides whether a report shows the guest that the operator launched.

use std::time::SystemTime;

use cfx_attestation::authority::Authority;
use cfx_attestation::collateral::key_server::AMD_KEY_SERVER;
use cfx_attestation::collateral::{self, KeyServer, Supplied, table};
use cfx_attestation::report::Report;
use cfx_attestation::verify::{self, Evidence, Policy, pins};
use cfx_channel::binding;
use cfx_channel::keys::PublicKey;
use cfx_formats::attestation::{Check, Outcome, Verdict};
use cfx_formats::evidence::Attestation;
use cfx_formats::workload::AttestationDemands;

use super::Error;
use super::state::PinFile;
use crate::system::environment;

pub fn certificate_cache() -> Option<collateral::Cache> {
    environment::cache_folder().map(|root| collateral::Cache::new(root.join("attestation")))
}

#[derive(Clone)]
pub struct Expectation {
    pub operator: PublicKey,
    pub name: String,
    pub measurement: [u8; 48],
    pub demands: AttestationDemands,
    /// Only for a guest that the operator asked to have simulated.
    pub development_root: Option<Authority>,
    /// Absent where no secret depends on the verdict.
    pub history: Option<History>,
}

/// What the workload's earlier reports have shown.
#[derive(Clone)]
pub struct History {
    pub pins: PinFile,
    /// Whether the guest has yet to get its first release.
    pub is_new: bool,
}

impl Expectation {
    pub fn policy(&self, attestation: &Attestation) -> Result<Policy, Error> {
        let Attestation { nonce, guest_key, quote } = attestation;
        let (release, demanded) = (quote.release.as_deref(), Policy::demanding(&self.demands)?);
        // A simulated chip is none of the operator's, and has no memory to hide or pin.
        let demanded = match self.development_root {
            Some(_) => Policy { minimum_tcb: demanded.minimum_tcb, ..Policy::default() },
            None => demanded,
        };
        Ok(Policy {
            development_root: self.development_root.clone(),
            measurement: Some(self.measurement),
            host_data: Some(binding::host_data(self.operator, &self.name)),
            report_data: Some(binding::report_data(nonce, PublicKey(*guest_key), release)),
            ..demanded
        })
    }

    /// Returns the evidence, with whatever the cache has added to it.
    pub fn judge(&self, attestation: &Attestation) -> Result<Evidence, Error> {
        let policy = self.policy(attestation)?;
        let evidence = self.complete(attestation, &policy)?;
        accept(&verify::verify(&evidence, &policy, SystemTime::now()))?;
        if let Some(History { pins, is_new }) = &self.history {
            pins.update(|pins| pins::admit(pins, &evidence, &policy, *is_new).map_err(unpinned))?;
        }
        Ok(evidence)
    }

    pub fn complete(&self, attestation: &Attestation, policy: &Policy) -> Result<Evidence, Error> {
        let (quote, root) = (&attestation.quote, self.development_root.as_ref());
        let certificates = table::certificates(&quote.certificate_table);
        let supplied = Supplied::new(Report::parse(&quote.report)?, certificates);
        let Some(cache) = certificate_cache().filter(|_| root.is_none()) else {
            return Ok(supplied.complete(None, root)?);
        };
        let server = KeyServer::new(self.demands.key_server.as_deref().unwrap_or(AMD_KEY_SERVER));
        let server = server.map_err(collateral::Error::from)?;
        Ok(cache.gather(&supplied, policy, &server, SystemTime::now())?)
    }
}

pub fn accept(verdict: &Verdict) -> Result<(), Error> {
    if verdict.accepted { Ok(()) } else { Err(Error::Distrusted(failures(&verdict.checks))) }
}

fn unpinned(failed: Vec<Check>) -> Error {
    let find = |name| failed.iter().find(|check| check.name == name);
    let remedy = match (find(pins::PRODUCT_CHECK), find(pins::CHIP_CHECK)) {
        (Some(_), _) => {
            "if the workload is to run on both, list them in attestation.products".into()
        }
        (_, Some(Check { found, .. })) => format!(
            "if that chip is in a host of yours, run: cfxctl trust add {} --workload FILE",
            crate::terminal::quoted(found)
        ),
        _ => "update the host's firmware and microcode; `cfxctl trust show` has the floors".into(),
    };
    Error::Distrusted(format!("{}\n  {remedy}", failures(&failed)))
}

fn failures(checks: &[Check]) -> String {
    let failed = checks.iter().filter(|check| check.outcome == Outcome::Failed);
    let lines = failed.map(|Check { name, found, expected, .. }| {
        format!("{name}: found {found}, expected {}", expected.as_deref().unwrap_or_default())
    });
    Vec::from_iter(lines).join("\n  ")
}
