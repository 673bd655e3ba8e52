//! A simulated secure processor: a key with its certificate, which signs reports.

use openssl::ecdsa::EcdsaSig;
use openssl::sha::sha384;

use super::issuer::{Holder, Role};
use super::{Error, Signer};
use crate::product::{KeyKind, Product};
use crate::report::{
    ECDSA_P384_SHA384, POLICY_USUAL, REPORT_BYTES, Report, SCALAR_BYTES, SIGNED_BYTES, offset,
};
use crate::tcb::Tcb;
use crate::x509::extensions::{self, IA5_STRING, INTEGER};
use crate::x509::{Certificate, Validity};

/// In the form that reports have.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// Turin uses the first 8 bytes.
    pub chip_id: [u8; 64],
    pub tcb: [u8; 8],
}

/// What a report says about the guest that asked for it.
#[derive(Clone, Debug)]
pub struct Guest {
    pub policy: u64,
    pub vmpl: u32,
    pub measurement: [u8; 48],
    pub host_data: [u8; 32],
    pub report_data: [u8; 64],
}

impl Default for Guest {
    fn default() -> Self {
        let policy = POLICY_USUAL;
        Self { policy, vmpl: 0, measurement: [0; 48], host_data: [0; 32], report_data: [0; 64] }
    }
}

pub struct Chip {
    holder: Holder,
    product: Product,
    kind: KeyKind,
    identity: Identity,
}

impl Chip {
    pub fn new(signer: &Signer, identity: Identity, validity: Validity) -> Result<Self, Error> {
        let Signer { product, kind, .. } = *signer;
        let value = |tag, contents: &[u8]| [&[tag, contents.len() as u8], contents].concat();
        let mut claims = vec![
            (extensions::PRODUCT_NAME, value(IA5_STRING, product.to_string().as_bytes())),
            match kind {
                KeyKind::Vcek => {
                    (extensions::CHIP_ID, identity.chip_id[..product.chip_id_bytes()].to_vec())
                }
                KeyKind::Vlek => (extensions::PROVIDER, value(IA5_STRING, b"simulated")),
            },
        ];
        for (part, level) in Tcb::decode(identity.tcb, product).levels() {
            // DER integers are signed.
            claims.push((part.extension, value(INTEGER, &[0, level][usize::from(level < 0x80)..])));
        }
        let claims = claims.into_iter().map(|(id, value)| Ok((extensions::identifier(id)?, value)));
        let role = Role::Endorsed(claims.collect::<Result<_, Error>>()?);
        let holder = Holder::issue(Some(&signer.holder), &format!("SEV-{kind}"), role, validity)?;
        Ok(Self { holder, product, kind, identity })
    }

    pub fn certificate(&self) -> &Certificate {
        &self.holder.certificate
    }

    /// For a guest that is to sign its own reports.
    pub fn key_pkcs8(&self) -> Result<Vec<u8>, Error> {
        Ok(self.holder.key.private_key_to_pkcs8()?)
    }

    /// A signed report of version 5.
    pub fn report(&self, guest: &Guest) -> Result<Report, Error> {
        let mut bytes = [0; REPORT_BYTES];
        let mut put = |at: usize, value: &[u8]| bytes[at..][..value.len()].copy_from_slice(value);
        put(offset::VERSION, &5u32.to_le_bytes());
        put(offset::POLICY, &guest.policy.to_le_bytes());
        put(offset::VMPL, &guest.vmpl.to_le_bytes());
        put(offset::SIGNATURE_ALGORITHM, &ECDSA_P384_SHA384.to_le_bytes());
        put(offset::KEY_INFO, &[u8::from(self.kind == KeyKind::Vlek) << 2]);
        put(offset::REPORT_DATA, &guest.report_data);
        put(offset::MEASUREMENT, &guest.measurement);
        put(offset::HOST_DATA, &guest.host_data);
        put(offset::CHIP_ID, &self.identity.chip_id[..self.product.chip_id_bytes()]);
        let cpuid = match self.product {
            Product::Milan => [0x19, 0x01, 1],
            Product::Genoa => [0x19, 0x11, 1],
            Product::Turin => [0x1a, 0x02, 1],
        };
        put(offset::CPUID, &cpuid);
        for at in
            [offset::CURRENT_TCB, offset::REPORTED_TCB, offset::COMMITTED_TCB, offset::LAUNCH_TCB]
        {
            put(at, &self.identity.tcb);
        }
        self.sign(bytes)
    }

    /// Signs whatever `bytes` claim.
    pub fn sign(&self, mut bytes: [u8; REPORT_BYTES]) -> Result<Report, Error> {
        let (signed, rest) = bytes.split_at_mut(SIGNED_BYTES);
        let signature = EcdsaSig::sign(&sha384(signed), &*self.holder.key.ec_key()?)?;
        rest.fill(0);
        for (field, scalar) in rest.chunks_mut(SCALAR_BYTES).zip([signature.r(), signature.s()]) {
            field.iter_mut().zip(scalar.to_vec().iter().rev()).for_each(|(to, from)| *to = *from);
        }
        Ok(Report(bytes))
    }
}
