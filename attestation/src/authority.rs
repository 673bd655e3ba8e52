//! The root that a chain has to end in: AMD's for a product, or a development root.

use sev::certs::snp::builtin::{genoa, milan, turin};

use crate::product::{KeyKind, Product};
use crate::x509::{Certificate, Signed};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("OpenSSL cannot read the built-in root for {0}")]
    BuiltIn(Product),
    #[error("{0} is not a development root")]
    NotDevelopment(String),
}

#[derive(Clone, Debug)]
pub struct Authority {
    product: Product,
    root: Certificate,
    /// The ASK. AMD's ASVKs are not built in.
    built_in: Option<Certificate>,
}

impl Authority {
    pub fn amd(product: Product) -> Result<Self, Error> {
        let (ark, ask) = match product {
            Product::Milan => (milan::ARK, milan::ASK),
            Product::Genoa => (genoa::ARK, genoa::ASK),
            Product::Turin => (turin::ARK, turin::ASK),
        };
        let parse = |pem| Certificate::parse(pem).map_err(|_| Error::BuiltIn(product));
        Ok(Self { product, root: parse(ark)?, built_in: Some(parse(ask)?) })
    }

    /// Takes only a root that is labelled simulated, so that no other can stand in for AMD's.
    pub fn development(root: Certificate) -> Result<Self, Error> {
        match root.name().strip_prefix("ARK-").and_then(|product| product.parse().ok()) {
            Some(product) if root.is_simulated() && root.issued(&root) => {
                Ok(Self { product, root, built_in: None })
            }
            _ => Err(Error::NotDevelopment(root.name())),
        }
    }

    /// The root for a VCEK or VLEK. A development root vouches only for keys that are labelled
    /// simulated, so evidence without the label is always held to AMD's.
    pub fn of(key: &Certificate, development: Option<&Self>) -> Option<Self> {
        match development {
            Some(development) if key.is_simulated() => Some(development.clone()),
            _ => Self::amd(key.product()?).ok(),
        }
    }

    pub fn product(&self) -> Product {
        self.product
    }

    pub fn root(&self) -> &Certificate {
        &self.root
    }

    /// Whether a VCEK needs no chain.
    pub fn has_ask(&self) -> bool {
        self.built_in.is_some()
    }

    pub fn describe(&self) -> String {
        let owner = if self.root.is_simulated() { "the development root" } else { "AMD's" };
        format!("{owner} {}", self.root.name())
    }

    /// Whether the root has made `certificate` its signer for keys of this kind.
    pub fn appointed(&self, certificate: &Certificate, kind: KeyKind) -> bool {
        certificate.name() == kind.signer_name(self.product) && self.root.issued(certificate)
    }

    /// The ASK or ASVK that links `key` to the root, from `offered` or built in. A root among
    /// `offered` counts for nothing.
    pub fn signer_of<'a>(
        &'a self,
        key: &Certificate,
        offered: &'a [Certificate],
    ) -> Option<&'a Certificate> {
        let kind = key.key_kind().filter(|_| key.product() == Some(self.product))?;
        self.built_in.iter().chain(offered).find(|it| self.appointed(it, kind) && it.issued(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_built_in_ask_is_signed_by_its_own_root_only() {
        let all = Product::ALL.map(|product| Authority::amd(product).unwrap());
        for (authority, other) in all.iter().flat_map(|one| all.iter().map(move |it| (one, it))) {
            let ask = other.built_in.as_ref().unwrap();
            assert_eq!(authority.appointed(ask, KeyKind::Vcek), authority.product == other.product);
            assert!(!authority.appointed(ask, KeyKind::Vlek));
            assert!(Authority::development(authority.root.clone()).is_err());
        }
    }
}
