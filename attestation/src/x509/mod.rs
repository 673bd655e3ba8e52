//! Certificates and revocation lists, which OpenSSL parses and checks.

mod certificate;
mod crl;
pub(crate) mod extensions;
mod validity;

use std::sync::Once;

pub use certificate::Certificate;
pub(crate) use certificate::SIMULATED_ORGANIZATION;
pub use crl::Crl;
use openssl::md::Md;
pub use validity::{Validity, timestamp};

use crate::encoding;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not a {kind}: {cause}")]
    Encoding { kind: &'static str, cause: encoding::Error },
    #[error("not a {0}: its DER is damaged, cut short or of something else")]
    Malformed(&'static str),
    #[error("it holds {count} {kind}s, where one is needed")]
    Count { kind: &'static str, count: usize },
}

/// Comes before any use of OpenSSL. Version 3.0 fills its table of algorithms' names at the first fetch,
/// and lets other threads read it meanwhile. A certificate that one of them parses then has no key.
pub(crate) fn prepare_openssl() {
    static FIRST_FETCH: Once = Once::new();
    FIRST_FETCH.call_once(|| drop(Md::fetch(None, "SHA384", None)));
}

/// Something that is signed for a period.
pub trait Signed: Sized {
    /// What error messages call it.
    const KIND: &'static str;

    /// Parses the first object of `der`, and ignores what follows.
    fn from_der(der: &[u8]) -> Option<Self>;
    fn der(&self) -> &[u8];
    fn validity(&self) -> Validity;

    /// Takes DER, hex or PEM, and returns at least one object.
    fn parse_all(input: &[u8]) -> Result<Vec<Self>, Error> {
        let kind = Self::KIND;
        let bytes = encoding::decode(input).map_err(|cause| Error::Encoding { kind, cause })?;
        let (mut rest, mut all) = (&bytes[..], Vec::new());
        while all.is_empty() || !rest.is_empty() {
            let next = Self::from_der(rest).ok_or(Error::Malformed(kind))?;
            rest = rest.strip_prefix(next.der()).ok_or(Error::Malformed(kind))?.trim_ascii_start();
            all.push(next);
        }
        Ok(all)
    }

    fn parse(input: &[u8]) -> Result<Self, Error> {
        let one = <[Self; 1]>::try_from(Self::parse_all(input)?);
        one.map(|[it]| it).map_err(|all| Error::Count { kind: Self::KIND, count: all.len() })
    }
}
