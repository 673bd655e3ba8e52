//! One certificate: a root, an ASK or ASVK, or a VCEK or VLEK.

use openssl::bn::BigNum;
use openssl::ecdsa::EcdsaSig;
use openssl::nid::Nid;
use openssl::sha::{sha256, sha384};
use openssl::x509::{X509, X509NameRef, X509VerifyResult};

use super::{Signed, Validity};
use crate::report::{Report, SIGNED_BYTES};

/// The organization in every certificate of a development root.
pub(crate) const SIMULATED_ORGANIZATION: &str = "cfx development root (simulated)";

#[derive(Clone, Debug)]
pub struct Certificate {
    pub(crate) x509: X509,
    der: Vec<u8>,
    validity: Validity,
}

impl Signed for Certificate {
    const KIND: &'static str = "certificate";

    fn from_der(der: &[u8]) -> Option<Self> {
        super::prepare_openssl();
        let x509 = X509::from_der(der).ok()?;
        let validity = Validity::of(x509.not_before(), x509.not_after())?;
        Some(Self { der: x509.to_der().ok()?, x509, validity })
    }

    fn der(&self) -> &[u8] {
        &self.der
    }

    fn validity(&self) -> Validity {
        self.validity
    }
}

impl Certificate {
    pub fn to_pem(&self) -> String {
        pem::encode(&pem::Pem::new("CERTIFICATE", self.der()))
    }

    /// The subject's common name.
    pub fn name(&self) -> String {
        entry(self.x509.subject_name(), Nid::COMMONNAME)
    }

    pub fn issuer_name(&self) -> String {
        entry(self.x509.issuer_name(), Nid::COMMONNAME)
    }

    pub fn fingerprint(&self) -> [u8; 32] {
        sha256(&self.der)
    }

    pub fn is_simulated(&self) -> bool {
        entry(self.x509.subject_name(), Nid::ORGANIZATIONNAME) == SIMULATED_ORGANIZATION
    }

    /// Whether names and key usage allow it to have issued `subject`, and its signature is on it.
    pub fn issued(&self, subject: &Self) -> bool {
        self.x509.issued(&subject.x509) == X509VerifyResult::OK
            && self.x509.public_key().and_then(|key| subject.x509.verify(&key)).unwrap_or(false)
    }

    /// Whether it holds a P-384 key, whose signature is on the report's raw bytes.
    pub fn signed(&self, report: &Report) -> bool {
        let verify = || {
            let key = self.x509.public_key().ok()?.ec_key().ok()?;
            key.group().curve_name().filter(|curve| *curve == Nid::SECP384R1)?;
            let [r, s] = report.signature()?.map(|scalar| BigNum::from_slice(&scalar).ok());
            let signature = EcdsaSig::from_private_components(r?, s?).ok()?;
            signature.verify(&sha384(&report.bytes()[..SIGNED_BYTES]), &key).ok()
        };
        verify() == Some(true)
    }
}

/// Escaped, because names come from the host and end up on a terminal.
pub(super) fn entry(name: &X509NameRef, field: Nid) -> String {
    let first = name.entries_by_nid(field).next();
    first.map_or("(unnamed)".into(), |it| it.data().as_slice().escape_ascii().to_string())
}
