//! What the key server has for a report: where each piece is, and how to tell that it is genuine.

use std::path::PathBuf;

use super::{Error, Supplied};
use crate::authority::Authority;
use crate::product::{KeyKind, Product};
use crate::report::Report;
use crate::tcb::Tcb;
use crate::x509::{Certificate, Crl, Signed};

/// The entries under one root, for one kind of key.
pub struct Shelf {
    pub authority: Authority,
    kind: KeyKind,
}

pub struct Entry<'a, T> {
    pub title: String,
    /// Below the cache's folder. No text from outside is part of it.
    pub file: PathBuf,
    /// Below the key server's address.
    pub resource: String,
    is_genuine: Box<dyn Fn(&T) -> bool + 'a>,
}

impl<T: Signed> Entry<'_, T> {
    /// The only way to an entry's value, from the disk and from the network alike.
    pub fn accept(&self, bytes: &[u8]) -> Result<T, String> {
        let all = T::parse_all(bytes).map_err(|cause| cause.to_string())?;
        let genuine = all.into_iter().find(&self.is_genuine);
        genuine.ok_or_else(|| format!("it is not the {} that the root vouches for", self.title))
    }
}

impl Shelf {
    pub fn of(supplied: &Supplied, development: Option<&Authority>) -> Result<Self, Error> {
        let kind = supplied.report.key_kind().ok_or(Error::Unsigned)?;
        let authority = match (supplied.key(), development) {
            (Some(key), _) => Authority::of(key, development).ok_or(Error::NoProduct)?,
            (None, Some(development)) => development.clone(),
            (None, None) => {
                let known = |cpuid| Product::of_cpuid(cpuid).ok_or(Error::UnknownProcessor(cpuid));
                let reported = supplied.report.cpuid().map(known).transpose()?;
                Authority::amd(reported.or(supplied.product).ok_or(Error::NoProduct)?)?
            }
        };
        Ok(Self { authority, kind })
    }

    pub fn signer(&self) -> Entry<'_, Certificate> {
        let is_genuine = |it: &Certificate| self.authority.appointed(it, self.kind);
        self.entry(self.kind.signer(), "signer", "cert_chain", is_genuine)
    }

    pub fn crl(&self) -> Entry<'_, Crl> {
        self.entry(Crl::KIND, "crl", "crl", |it: &Crl| it.is_signed_by(self.authority.root()))
    }

    pub fn vcek<'a>(
        &'a self,
        report: &Report,
        chain: &'a [Certificate],
    ) -> Result<Entry<'a, Certificate>, Error> {
        if self.kind == KeyKind::Vlek {
            return Err(Error::NeedsVlek);
        }
        let (product, chip_id) = (self.authority.product(), report.chip_id().ok_or(Error::Masked)?);
        let tcb = Tcb::decode(report.reported_tcb(), product);
        let chip = hex::encode(&chip_id[..product.chip_id_bytes()]);
        let query: Vec<_> = tcb.levels().map(|(it, at)| format!("{}={at}", it.parameter)).collect();
        let file = format!("{chip}-{}", hex::encode(report.reported_tcb()));
        let is_genuine = move |it: &Certificate| {
            it.chip_id() == Some(chip_id)
                && it.tcb(product) == tcb
                && self.authority.signer_of(it, chain).is_some()
        };
        Ok(self.entry("VCEK", &file, &format!("{chip}?{}", query.join("&")), is_genuine))
    }

    fn entry<'a, T>(
        &self,
        title: &str,
        file: &str,
        resource: &str,
        is_genuine: impl Fn(&T) -> bool + 'a,
    ) -> Entry<'a, T> {
        let (product, root) = (self.authority.product(), self.authority.root());
        // Each development root has its own folder, so that none displaces what AMD signed.
        let (folder, label) = match root.is_simulated() {
            true => (format!("simulated-{}", hex::encode(&root.fingerprint()[..8])), "simulated "),
            false => (product.to_string(), ""),
        };
        let kind = self.kind.to_string().to_lowercase();
        Entry {
            title: format!("{label}{product} {title}"),
            file: format!("{folder}/{kind}/{file}.der").into(),
            resource: format!("{kind}/v1/{product}/{resource}"),
            is_genuine: Box::new(is_genuine),
        }
    }
}
