//! Makes keys, certificates and revocation lists, with the algorithms that AMD uses.

use std::time::{SystemTime, UNIX_EPOCH};

use openssl::asn1::{Asn1Object, Asn1OctetString, Asn1Time};
use openssl::bn::{BigNum, MsbOption};
use openssl::ec::{EcGroup, EcKey};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{Id, PKey, Private};
use openssl::pkey_ctx::PkeyCtx;
use openssl::x509::extension::{
    AuthorityKeyIdentifier, BasicConstraints, CrlNumber, KeyUsage, SubjectKeyIdentifier,
};
use openssl::x509::{X509, X509CrlBuilder, X509Extension, X509Name, X509RevokedBuilder};

use super::Error;
use crate::x509::{Certificate, SIMULATED_ORGANIZATION, Signed, Validity};

/// Half of AMD's size: these keys guard nothing, and are made in a tenth of the time.
const RSA_BITS: u32 = 2048;

pub enum Role {
    /// Signs certificates and lists, with RSA-PSS.
    Authority,
    /// Signs reports, with P-384. Its certificate has these extensions.
    Endorsed(Vec<(Asn1Object, Vec<u8>)>),
}

pub struct Holder {
    pub certificate: Certificate,
    pub key: PKey<Private>,
}

impl Holder {
    /// A new key with its certificate, which is self-signed if there is no `issuer`.
    pub fn issue(
        issuer: Option<&Self>,
        common_name: &str,
        role: Role,
        validity: Validity,
    ) -> Result<Self, Error> {
        crate::x509::prepare_openssl();
        let mut name = X509Name::builder()?;
        name.append_entry_by_nid(Nid::ORGANIZATIONNAME, SIMULATED_ORGANIZATION)?;
        name.append_entry_by_nid(Nid::COMMONNAME, common_name)?;
        let (name, key) = (name.build(), generate_key(&role)?);

        let mut builder = X509::builder()?;
        builder.set_version(2)?;
        builder.set_subject_name(&name)?;
        builder.set_issuer_name(issuer.map_or(&name, |it| it.certificate.x509.subject_name()))?;
        builder.set_pubkey(&key)?;
        builder.set_not_before(&*asn1_time(validity.from)?)?;
        builder.set_not_after(&*asn1_time(validity.until)?)?;
        let mut serial = BigNum::new()?;
        match role {
            Role::Authority => {
                serial.rand(63, MsbOption::ONE, false)?;
                let id = SubjectKeyIdentifier::new().build(&builder.x509v3_context(None, None))?;
                builder.append_extension(id)?;
                builder.append_extension(BasicConstraints::new().critical().ca().build()?)?;
                builder.append_extension(KeyUsage::new().key_cert_sign().crl_sign().build()?)?;
            }
            Role::Endorsed(extensions) => {
                for (id, value) in extensions {
                    let value = Asn1OctetString::new_from_bytes(&value)?;
                    builder.append_extension(X509Extension::new_from_der(&id, false, &value)?)?;
                }
            }
        }
        builder.set_serial_number(&*serial.to_asn1_integer()?)?;
        builder.sign(issuer.map_or(&key, |it| &it.key), MessageDigest::sha384())?;
        Ok(Self { certificate: Certificate::parse(&builder.build().to_der()?)?, key })
    }

    /// A revocation list, as DER.
    pub fn revoke(&self, all: &[&Certificate], validity: Validity) -> Result<Vec<u8>, ErrorStack> {
        let (issuer, issued) = (&self.certificate.x509, asn1_time(validity.from)?);
        let mut builder = X509CrlBuilder::new()?;
        builder.set_issuer_name(issuer.subject_name())?;
        builder.set_last_update(&issued)?;
        builder.set_next_update(&*asn1_time(validity.until)?)?;
        let blank = X509::builder()?;
        let context = blank.x509v3_context(Some(issuer), None);
        builder.append_extension(AuthorityKeyIdentifier::new().keyid(true).build(&context)?)?;
        let number = BigNum::from_slice(&seconds(validity.from).to_be_bytes())?;
        builder.append_extension(CrlNumber::new(number)?.build()?)?;
        for certificate in all {
            let mut entry = X509RevokedBuilder::new()?;
            entry.set_serial_number(certificate.x509.serial_number())?;
            entry.set_revocation_date(&issued)?;
            builder.add_revoked(entry.build())?;
        }
        builder.sign(&self.key, MessageDigest::sha384())?;
        builder.build()?.to_der()
    }
}

fn generate_key(role: &Role) -> Result<PKey<Private>, ErrorStack> {
    if let Role::Endorsed(_) = role {
        return EcKey::generate(&*EcGroup::from_curve_name(Nid::SECP384R1)?)?.try_into();
    }
    let mut generator = PkeyCtx::new_id(Id::RSA_PSS)?;
    generator.keygen_init()?;
    generator.set_rsa_keygen_bits(RSA_BITS)?;
    generator.keygen()
}

fn seconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs().cast_signed())
}

fn asn1_time(time: SystemTime) -> Result<Asn1Time, ErrorStack> {
    Asn1Time::from_unix(seconds(time))
}
