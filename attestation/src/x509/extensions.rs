//! What AMD's extensions in a VCEK or VLEK say about its key.

use foreign_types::{ForeignType, ForeignTypeRef};
use openssl::asn1::{Asn1Object, Asn1OctetStringRef};
use openssl::error::ErrorStack;

use super::Certificate;
use crate::product::{KeyKind, Product};
use crate::tcb::Tcb;

pub const PRODUCT_NAME: &str = "2";
pub const CHIP_ID: &str = "4";
pub const PROVIDER: &str = "5";

pub const INTEGER: u8 = 0x02;
pub const IA5_STRING: u8 = 0x16;
const OCTET_STRING: u8 = 0x04;

pub fn identifier(extension: &str) -> Result<Asn1Object, ErrorStack> {
    Asn1Object::from_str(&format!("1.3.6.1.4.1.3704.1.{extension}"))
}

impl Certificate {
    pub fn product(&self) -> Option<Product> {
        self.text(PRODUCT_NAME)?.parse().ok()
    }

    /// Nothing for a certificate that endorses no key for reports.
    pub fn key_kind(&self) -> Option<KeyKind> {
        match (self.extension(CHIP_ID), self.extension(PROVIDER)) {
            (Some(_), None) => Some(KeyKind::Vcek),
            (None, Some(_)) => Some(KeyKind::Vlek),
            _ => None,
        }
    }

    /// The chip of a VCEK, padded with zeros as in a report.
    pub fn chip_id(&self) -> Option<[u8; 64]> {
        // AMD's certificates hold the bare id, where X.509 asks for DER. Both are unambiguous.
        let value = self.extension(CHIP_ID)?;
        let is_id = |id: &&[u8]| matches!(id.len(), 8 | 64);
        let id = Some(value).filter(is_id).or(contents(OCTET_STRING, value).filter(is_id))?;
        Some(std::array::from_fn(|index| id.get(index).copied().unwrap_or(0)))
    }

    /// The cloud provider of a VLEK.
    pub fn provider(&self) -> Option<String> {
        self.text(PROVIDER)
    }

    /// A level that is missing or malformed is left out, so the result equals no report's.
    pub fn tcb(&self, product: Product) -> Tcb {
        Tcb::collect(product, |part| match contents(INTEGER, self.extension(part.extension)?)? {
            [level @ ..0x80] | [0, level] => Some(*level),
            _ => None,
        })
    }

    fn text(&self, extension: &str) -> Option<String> {
        Some(contents(IA5_STRING, self.extension(extension)?)?.escape_ascii().to_string())
    }

    /// The `openssl` crate reads standard extensions only.
    fn extension(&self, extension: &str) -> Option<&[u8]> {
        let (certificate, wanted) = (self.x509.as_ptr(), identifier(extension).ok()?);
        // SAFETY: both pointers are live. An index that the search returns is in range, and an
        // extension always has data, which the certificate owns and never changes.
        unsafe {
            let index = openssl_sys::X509_get_ext_by_OBJ(certificate, wanted.as_ptr(), -1);
            (index >= 0).then(|| {
                let extension = openssl_sys::X509_get_ext(certificate, index);
                let data = openssl_sys::X509_EXTENSION_get_data(extension);
                Asn1OctetStringRef::from_ptr(data).as_slice()
            })
        }
    }
}

/// The contents of one DER value of under 128 bytes, which all of these are.
fn contents(tag: u8, value: &[u8]) -> Option<&[u8]> {
    let [found, length @ ..0x80, contents @ ..] = value else { return None };
    (*found == tag && usize::from(*length) == contents.len()).then_some(contents)
}
