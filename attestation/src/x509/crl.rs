//! A certificate revocation list.

use std::sync::Arc;

use std::cmp::Ordering;

use openssl::nid::Nid;
use openssl::x509::{CrlStatus, X509Crl};

use super::certificate::entry;
use super::{Certificate, Signed, Validity};

#[derive(Clone)]
pub struct Crl {
    x509: Arc<X509Crl>,
    der: Vec<u8>,
    validity: Validity,
}

impl Signed for Crl {
    const KIND: &'static str = "revocation list";

    fn from_der(der: &[u8]) -> Option<Self> {
        super::prepare_openssl();
        let x509 = X509Crl::from_der(der).ok()?;
        // A list that promises no next update is never taken as current.
        let until = x509.next_update().unwrap_or(x509.last_update());
        let validity = Validity::of(x509.last_update(), until)?;
        Some(Self { der: x509.to_der().ok()?, x509: Arc::new(x509), validity })
    }

    fn der(&self) -> &[u8] {
        &self.der
    }

    fn validity(&self) -> Validity {
        self.validity
    }
}

impl Crl {
    pub fn issuer_name(&self) -> String {
        entry(self.x509.issuer_name(), Nid::COMMONNAME)
    }

    pub fn is_signed_by(&self, issuer: &Certificate) -> bool {
        self.x509.issuer_name().try_cmp(issuer.x509.subject_name()).is_ok_and(Ordering::is_eq)
            && issuer.x509.public_key().and_then(|key| self.x509.verify(&key)).unwrap_or(false)
    }

    /// Serial numbers are unique for one issuer only, so ask only about what the list's issuer signed.
    pub fn revokes(&self, certificate: &Certificate) -> bool {
        matches!(self.x509.get_by_serial(certificate.x509.serial_number()), CrlStatus::Revoked(_))
    }
}
