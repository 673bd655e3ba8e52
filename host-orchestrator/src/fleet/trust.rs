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
            // A newer cfx must not lock the operator out of guests that hold their secrets already.
            None => Policy {
                require_patched: self.history.as_ref().is_some_and(|it| it.is_new),
                ..demanded
            },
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
    let remedy = match verdict.failures()[..] {
        _ if verdict.accepted => return Ok(()),
        [verify::PATCHED_CHECK] => {
            "\n  update the host's BIOS, SEV firmware and microcode; or, to accept their known flaws, name \
             the levels that it has in attestation.min_tcb (for doctor, in --min-tcb)"
        }
        _ => "",
    };
    Err(Error::Distrusted(failures(&verdict.checks) + remedy))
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

#[cfg(test)]
mod tests {
    use cfx_attestation::product::{KeyKind, Product};
    use cfx_attestation::simulated::{Chip, DevelopmentRoot, Guest, Identity};
    use cfx_attestation::x509::Validity;
    use cfx_formats::production::Quote;

    use super::*;
    use crate::fleet::state::State;

    /// No real key can sign for a test, so the policy for real guests is shown a simulated chip.
    #[test]
    fn a_new_real_guest_needs_a_patched_host_unless_the_workload_names_a_floor() {
        let (folder, now) = (tempfile::tempdir().unwrap(), SystemTime::now());
        let hour = std::time::Duration::from_secs(3600);
        let valid = Validity { from: now - hour, until: now + hour };
        let root = DevelopmentRoot::generate(Product::Milan, valid).unwrap();
        let signer = root.appoint(KeyKind::Vcek, valid).unwrap();
        let identity = Identity { chip_id: [1; 64], tcb: [4, 0, 0, 0, 0, 0, 24, 222] };
        let chip = Chip::new(&signer, identity, valid).unwrap();
        let evidence = Evidence {
            report: chip.report(&Guest::default()).unwrap(),
            key: chip.certificate().clone(),
            chain: vec![signer.certificate().clone()],
            crl: None,
        };
        let pins = State::open(folder.path()).unwrap().pin_file("/w.toml".as_ref(), false).unwrap();
        let judge = |is_new, min_tcb: Option<&str>| {
            let expected = Expectation {
                operator: PublicKey([0; 32]),
                name: "a".into(),
                measurement: [0; 48],
                demands: AttestationDemands {
                    min_tcb: min_tcb.map(Into::into),
                    ..Default::default()
                },
                development_root: None,
                history: Some(History { pins: pins.clone(), is_new }),
            };
            let quote = Quote { report: Vec::new(), certificate_table: Vec::new(), release: None };
            let attestation = Attestation { nonce: [0; 32], guest_key: [0; 32], quote };
            let policy = Policy {
                development_root: Some(root.authority().clone()),
                host_data: None,
                report_data: None,
                ..expected.policy(&attestation).unwrap()
            };
            accept(&verify::verify(&evidence, &policy, now)).map_err(|it| it.to_string())
        };
        let refusal = judge(true, None).unwrap_err();
        assert!(refusal.contains("at least snp=31,microcode=222"), "{refusal}");
        assert!(refusal.contains("attestation.min_tcb"), "{refusal}");
        assert_eq!((judge(true, Some("snp=24")), judge(false, None)), (Ok(()), Ok(())));
    }
}
