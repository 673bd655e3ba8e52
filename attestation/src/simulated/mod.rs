//! A development root: AMD's hierarchy of keys in miniature, for guests without the hardware.
//!
//! Its evidence has the form of the real thing and goes through the same verifier. Every certificate
//! is labelled simulated, and only a policy that names the root accepts it.

mod chip;
mod issuer;

use openssl::error::ErrorStack;
use openssl::pkey::PKey;

pub use chip::{Chip, Guest, Identity};
use issuer::{Holder, Role};

use crate::authority::{self, Authority};
use crate::product::{KeyKind, Product};
use crate::x509::{self, Certificate, Crl, Signed, Validity};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("OpenSSL cannot make simulated evidence: {0}")]
    OpenSsl(#[from] ErrorStack),
    #[error(transparent)]
    X509(#[from] x509::Error),
    #[error(transparent)]
    Authority(#[from] authority::Error),
    #[error("the key is not the development root's")]
    OtherKey,
}

/// Stands in for an ARK.
pub struct DevelopmentRoot {
    holder: Holder,
    authority: Authority,
}

/// Stands in for an ASK or an ASVK.
pub struct Signer {
    holder: Holder,
    product: Product,
    kind: KeyKind,
}

impl DevelopmentRoot {
    pub fn generate(product: Product, validity: Validity) -> Result<Self, Error> {
        Self::of(Holder::issue(None, &format!("ARK-{product}"), Role::Authority, validity)?)
    }

    /// Takes back a root's certificate and its [`key_pem`](Self::key_pem).
    pub fn restore(certificate: Certificate, key_pem: &[u8]) -> Result<Self, Error> {
        // With no passphrase given, OpenSSL would ask the terminal for one.
        let key = PKey::private_key_from_pem_passphrase(key_pem, b"")?;
        if !certificate.x509.public_key()?.public_eq(&key) {
            return Err(Error::OtherKey);
        }
        Self::of(Holder { certificate, key })
    }

    fn of(holder: Holder) -> Result<Self, Error> {
        Ok(Self { authority: Authority::development(holder.certificate.clone())?, holder })
    }

    pub fn key_pem(&self) -> Result<Vec<u8>, Error> {
        Ok(self.holder.key.private_key_to_pem_pkcs8()?)
    }

    /// What a policy needs to accept this root's evidence.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    pub fn appoint(&self, kind: KeyKind, validity: Validity) -> Result<Signer, Error> {
        let product = self.authority.product();
        let name = kind.signer_name(product);
        let holder = Holder::issue(Some(&self.holder), &name, Role::Authority, validity)?;
        Ok(Signer { holder, product, kind })
    }

    pub fn crl(&self, revoked: &[&Signer], validity: Validity) -> Result<Crl, Error> {
        let revoked: Vec<_> = revoked.iter().map(|signer| signer.certificate()).collect();
        Ok(Crl::parse(&self.holder.revoke(&revoked, validity)?)?)
    }
}

impl Signer {
    pub fn certificate(&self) -> &Certificate {
        &self.holder.certificate
    }
}
