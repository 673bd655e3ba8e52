//! Ed25519 keys, and the documents that they sign.

use cfx_formats::deployment::Signed;
use cfx_formats::document::{Document, DocumentError};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

/// What precedes an Ed25519 key in a SubjectPublicKeyInfo.
pub(crate) const KEY_INFO: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

const SEED_BYTES: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the system has no randomness to give")]
    Randomness,
    #[error("not an Ed25519 private key in PKCS#8 form")]
    NotAKey,
    #[error("the {0} is not signed by the operator's key")]
    Unsigned(&'static str),
    #[error(transparent)]
    Document(#[from] DocumentError),
}

pub fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| Error::Randomness)?;
    Ok(bytes)
}

pub struct PrivateKey {
    pair: Ed25519KeyPair,
    pkcs8: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublicKey(pub [u8; 32]);

impl PrivateKey {
    pub fn generate() -> Result<Self, Error> {
        Self::from_seed(&random::<SEED_BYTES>()?)
    }

    /// Always the same for this key, which it tells nothing of.
    pub fn derive_key(&self, purpose: &str) -> Result<Self, Error> {
        Self::from_seed(&self.derive(purpose, &[])[..SEED_BYTES])
    }

    fn from_seed(seed: &[u8]) -> Result<Self, Error> {
        // Version 1 of PKCS#8, which OpenSSL reads too: this header, and then the seed.
        const HEADER: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
        Self::from_pkcs8(&[HEADER, seed].concat())
    }

    pub fn from_pkcs8(der: &[u8]) -> Result<Self, Error> {
        let pair = Ed25519KeyPair::from_pkcs8_maybe_unchecked(der).map_err(|_| Error::NotAKey)?;
        Ok(Self { pair, pkcs8: der.into() })
    }

    pub fn pkcs8(&self) -> &[u8] {
        &self.pkcs8
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(std::array::from_fn(|index| self.pair.public_key().as_ref()[index]))
    }

    /// A keyed hash of `parts`, which only this key's holder can compute.
    pub fn derive(&self, purpose: &str, parts: &[&[u8]]) -> [u8; 48] {
        // Ed25519's signatures are deterministic, and no encoding of the key's file changes them.
        let secret = self.pair.sign(format!("cfx secret for {purpose}\0").as_bytes());
        let mut hash = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA384, secret.as_ref()));
        for part in parts {
            hash.update(&(part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        let tag = hash.sign();
        std::array::from_fn(|index| tag.as_ref()[index])
    }

    pub fn sign<D: Document>(&self, document: &D) -> Result<Signed, Error> {
        Ok(self.sign_text::<D>(String::from_utf8_lossy(&document.to_json()?).into_owned()))
    }

    /// For other tools' formats. No JSON starts as cfx's own messages do, or as a TLS handshake's.
    pub fn sign_json(&self, json: &serde_json::Value) -> Vec<u8> {
        self.pair.sign(json.to_string().as_bytes()).as_ref().into()
    }

    /// For a document whose text, and so whose id, has to stay as it is.
    pub fn sign_text<D: Document>(&self, payload: String) -> Signed {
        Signed { signature: hex::encode(self.pair.sign(&message::<D>(&payload))), payload }
    }
}

impl PublicKey {
    /// As a SubjectPublicKeyInfo.
    pub fn info(&self) -> Vec<u8> {
        [KEY_INFO, &self.0].concat()
    }

    pub fn from_info(info: &[u8]) -> Option<Self> {
        info.strip_prefix(KEY_INFO)?.try_into().ok().map(Self)
    }

    /// Parses nothing before the signature has been checked.
    pub fn open<D: Document>(&self, signed: &Signed) -> Result<D, Error> {
        let signature = hex::decode(&signed.signature).unwrap_or_default();
        (UnparsedPublicKey::new(&ED25519, self.0)
            .verify(&message::<D>(&signed.payload), &signature))
        .map_err(|_| Error::Unsigned(D::KIND))?;
        Ok(D::from_json(signed.payload.as_bytes())?)
    }
}

/// The prefix keeps one kind of document from passing for another, or for a TLS handshake.
fn message<D: Document>(payload: &str) -> Vec<u8> {
    format!("cfx {}\0{payload}", D::KIND).into_bytes()
}

#[cfg(test)]
mod tests {
    use cfx_formats::deployment::{Manifest, Order};

    use super::*;

    #[test]
    fn a_document_opens_only_unchanged_with_its_key_and_as_its_kind() {
        let (key, other) = (PrivateKey::generate().unwrap(), PrivateKey::generate().unwrap());
        let order = Order { guest_key: [1; 32], serial: 7, release: "abc".into() };
        let signed = key.sign(&order).unwrap();
        let reloaded = PrivateKey::from_pkcs8(key.pkcs8()).unwrap().public();
        assert_eq!(reloaded.open::<Order>(&signed).unwrap(), order);

        assert!(matches!(other.public().open::<Order>(&signed), Err(Error::Unsigned(_))));
        assert!(matches!(reloaded.open::<Manifest>(&signed), Err(Error::Unsigned(_))));
        let changed = Signed { payload: signed.payload.replace('7', "8"), ..signed.clone() };
        let bare = Signed { signature: String::new(), ..signed };
        for forged in [changed, bare] {
            assert!(matches!(reloaded.open::<Order>(&forged), Err(Error::Unsigned(_))));
        }
    }
}
