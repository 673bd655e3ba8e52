//! Decides whether a report shows the guest that the operator launched.

use std::time::SystemTime;

use cfx_attestation::authority::Authority;
use cfx_attestation::collateral::key_server::AMD_KEY_SERVER;
use cfx_attestation::collateral::{self, KeyServer, Supplied, table};
use cfx_attestation::report::Report;
use cfx_attestation::verify::{self, Evidence, Policy};
use cfx_attestation::x509::{Crl, Signed};
use cfx_channel::binding;
use cfx_channel::keys::PublicKey;
use cfx_formats::attestation::{Check, Outcome, Verdict};
use cfx_formats::evidence::Attestation;
use cfx_formats::workload::AttestationDemands;

use super::Error;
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
}

impl Expectation {
    pub fn policy(&self, attestation: &Attestation) -> Result<Policy, Error> {
        let Attestation { nonce, guest_key, quote } = attestation;
        let (release, demands) = (quote.release.as_deref(), &self.demands);
        let floor = demands.min_tcb.as_deref().map(str::parse).transpose();
        // A simulated chip has no revocation list, and no memory to hide or pin.
        let is_real = self.development_root.is_none();
        Ok(Policy {
            development_root: self.development_root.clone(),
            require_crl: is_real && demands.require_crl,
            minimum_tcb: floor.map_err(|cause| Error::Floor(format!("{cause}")))?,
            require_ciphertext_hiding: is_real && demands.require_ciphertext_hiding,
            require_no_page_moves: is_real && demands.require_no_page_moves,
            measurement: Some(self.measurement),
            host_data: Some(binding::host_data(self.operator, &self.name)),
            report_data: Some(binding::report_data(nonce, PublicKey(*guest_key), release)),
            ..Policy::default()
        })
    }

    /// Returns the evidence, with whatever the cache has added to it.
    pub fn judge(&self, attestation: &Attestation) -> Result<Evidence, Error> {
        let evidence = self.complete(attestation)?;
        accept(&verify::verify(&evidence, &self.policy(attestation)?, SystemTime::now()))?;
        Ok(evidence)
    }

    /// The key server is asked only for what neither the host nor the cache has.
    fn complete(&self, attestation: &Attestation) -> Result<Evidence, Error> {
        let (quote, root) = (&attestation.quote, self.development_root.as_ref());
        let report = Report::parse(&quote.report)?;
        let supplied =
            || Supplied::new(report.clone(), table::certificates(&quote.certificate_table));
        let (cache, now) = (certificate_cache(), SystemTime::now());
        let known = supplied().complete(cache.as_ref(), root);
        let is_lacking = match &known {
            Ok(evidence) => {
                let is_current = |crl: &Crl| crl.validity().lapse(now).is_none();
                self.demands.require_crl && !evidence.crl.as_ref().is_some_and(is_current)
            }
            Err(cause) => {
                matches!(cause, collateral::Error::NotCached | collateral::Error::Damaged { .. })
            }
        };
        let Some(cache) = cache.filter(|_| is_lacking && root.is_none()) else { return Ok(known?) };
        let server = KeyServer::new(self.demands.key_server.as_deref().unwrap_or(AMD_KEY_SERVER));
        cache.fill(&supplied(), None, &server.map_err(collateral::Error::from)?, false, now)?;
        Ok(supplied().complete(Some(&cache), None)?)
    }
}

pub fn accept(verdict: &Verdict) -> Result<(), Error> {
    if verdict.accepted {
        return Ok(());
    }
    let failed = verdict.checks.iter().filter(|check| check.outcome == Outcome::Failed);
    let lines = failed.map(|Check { name, found, expected, .. }| {
        format!("{name}: found {found}, expected {}", expected.as_deref().unwrap_or_default())
    });
    Err(Error::Distrusted(Vec::from_iter(lines).join("\n  ")))
}
