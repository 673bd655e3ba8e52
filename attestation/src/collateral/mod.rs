//! The certificates and revocation lists that a report needs beside it, kept so that no boot
//! depends on AMD's key server.

mod cache;
mod entries;
mod gather;
pub mod key_server;
pub mod table;

use std::io;
use std::path::PathBuf;

pub use cache::Cache;
pub use cfx_formats::receipts::{Filled, Source};
pub use key_server::KeyServer;

use crate::authority::{self, Authority};
use crate::product::{Cpuid, Product};
use crate::report::Report;
use crate::verify::Evidence;
use crate::x509::{Certificate, Crl};
use entries::Shelf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the report does not say whether it is from Milan, Genoa or Turin; name the product")]
    NoProduct,
    #[error(
        "the report is from a processor of {0}, for which cfx has no root of AMD's; it knows Milan, Genoa \
         and Turin, and not Venice"
    )]
    UnknownProcessor(Cpuid),
    #[error("the report is signed by neither a VCEK nor a VLEK")]
    Unsigned,
    #[error("the report is signed by a VLEK, whose certificate only its host can supply")]
    NeedsVlek,
    #[error("the host masks the chip id, so only it can supply the VCEK")]
    Masked,
    #[error("no VCEK was supplied, and none for this chip and TCB is cached; fetch it first")]
    NotCached,
    #[error("the cached {path} is damaged ({reason}); fetch it again")]
    Damaged { path: PathBuf, reason: String },
    #[error("cannot write {path}: {cause}")]
    Unwritable { path: PathBuf, cause: io::Error },
    #[error("the answer from {url} is of no use: {reason}")]
    BadAnswer { url: String, reason: String },
    #[error(transparent)]
    KeyServer(#[from] key_server::Error),
    #[error(transparent)]
    Authority(#[from] authority::Error),
}

/// A report, and whatever came with it.
#[derive(Clone)]
pub struct Supplied {
    pub report: Report,
    /// The VCEK or VLEK, and its chain, in any order. There may be none.
    pub certificates: Vec<Certificate>,
    pub crl: Option<Crl>,
    /// For a report of version 2 without its certificate: nothing else then names the product.
    pub product: Option<Product>,
}

impl Supplied {
    pub fn new(report: Report, certificates: Vec<Certificate>) -> Self {
        Self { report, certificates, crl: None, product: None }
    }

    fn key(&self) -> Option<&Certificate> {
        let keys = || self.certificates.iter().filter(|it| it.key_kind().is_some());
        keys().find(|key| key.signed(&self.report)).or_else(|| keys().next())
    }

    /// Adds from the cache what is missing. It never uses the network.
    pub fn complete(
        self,
        cache: Option<&Cache>,
        development: Option<&Authority>,
    ) -> Result<Evidence, Error> {
        let (mut key, mut crl) = (self.key().cloned(), None);
        let mut chain = self.certificates.clone();
        let shelf = Shelf::of(&self, development);
        if let (Ok(shelf), Some(cache)) = (&shelf, cache) {
            if key.as_ref().is_none_or(|key| shelf.authority.signer_of(key, &chain).is_none()) {
                chain.extend(cache.read(&shelf.signer())?);
            }
            if let (None, Ok(entry)) = (&key, shelf.vcek(&self.report, &chain)) {
                key = cache.read(&entry)?;
            }
            if self.crl.is_none() {
                crl = cache.read(&shelf.crl())?;
            }
        }
        // A certificate of the wrong sort is evidence too: the verdict says what it lacks.
        let Some(key) = key.or_else(|| self.certificates.first().cloned()) else {
            return Err(shelf?.vcek(&self.report, &chain).err().unwrap_or(Error::NotCached));
        };
        Ok(Evidence { report: self.report, key, chain, crl: self.crl.or(crl) })
    }
}
