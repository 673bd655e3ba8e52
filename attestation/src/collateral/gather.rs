//! Completes a running guest's evidence, with as few requests as will do.

use std::time::SystemTime;

use super::entries::Shelf;
use super::{Cache, Error, KeyServer, Supplied};
use crate::product::{ChipId, KeyKind, Product};
use crate::verify::{Evidence, Policy};

impl Cache {
    /// The key server is asked only for what `policy` needs and neither the host nor the cache has.
    ///
    /// A report of version 2 does not name its product. Each that it could be is tried, and the one
    /// whose key signed the report decides.
    pub fn gather(
        &self,
        supplied: &Supplied,
        policy: &Policy,
        server: &KeyServer,
        now: SystemTime,
    ) -> Result<Evidence, Error> {
        let root = policy.development_root.as_ref();
        let guesses = guesses(supplied, policy);
        let is_signed = |evidence: &Evidence| evidence.key.signed(&evidence.report);
        let is_known = |guess: &&Supplied| {
            (*guess).clone().complete(Some(self), root).is_ok_and(|it| is_signed(&it))
        };
        let known = guesses.iter().find(is_known).map(std::slice::from_ref);
        let mut outcome = Err(Error::NoProduct);
        for guess in known.unwrap_or(&guesses) {
            let tried = self.fetch_needed(guess, policy, server, now);
            match tried.and_then(|()| guess.clone().complete(Some(self), root)) {
                Ok(evidence) if is_signed(&evidence) => return Ok(evidence),
                // The verdict on evidence says more than a failed request.
                Err(_) if outcome.is_ok() => {}
                other => outcome = other,
            }
        }
        outcome
    }

    fn fetch_needed(
        &self,
        supplied: &Supplied,
        policy: &Policy,
        server: &KeyServer,
        now: SystemTime,
    ) -> Result<(), Error> {
        // Completing the evidence says what is wrong with it.
        let Ok(shelf) = Shelf::of(supplied, policy.development_root.as_ref()) else {
            return Ok(());
        };
        let mut chain = supplied.certificates.clone();
        let has_signer = match supplied.key() {
            Some(key) => shelf.authority.signer_of(key, &chain).is_some(),
            None => shelf.vcek(&supplied.report, &[]).map(|_| shelf.authority.has_ask())?,
        };
        let needs_asvk = supplied.report.key_kind() == Some(KeyKind::Vlek);
        let lacks_signer = !has_signer && (needs_asvk || supplied.key().is_none());
        // A damaged entry would stop every later enrolment, so it is replaced even if it is not needed.
        if lacks_signer || self.read(&shelf.signer()).is_err() {
            chain.push(self.ensure(&shelf.signer(), server, false, now)?.0);
        }
        if supplied.key().is_none() {
            self.ensure(&shelf.vcek(&supplied.report, &chain)?, server, false, now)?;
        }
        if policy.require_crl || self.read(&shelf.crl()).is_err() {
            self.ensure(&shelf.crl(), server, false, now)?;
        }
        Ok(())
    }
}

fn guesses(supplied: &Supplied, policy: &Policy) -> Vec<Supplied> {
    let report = &supplied.report;
    if supplied.key().is_some() || report.cpuid().is_some() || supplied.product.is_some() {
        return vec![supplied.clone()];
    }
    let is_short = report.chip_id().is_some_and(|id| ChipId(id).is_short());
    let fits = |product: &Product| (*product == Product::Turin) == is_short;
    let mut products = Vec::from_iter(Product::ALL.into_iter().filter(fits));
    products.sort_by_key(|product| !policy.products.contains(product));
    products.into_iter().map(|it| Supplied { product: Some(it), ..supplied.clone() }).collect()
}
