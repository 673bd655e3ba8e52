//! TLS 1.3 between two raw Ed25519 keys.
//!
//! The handshake proves only that each end holds the key that it shows. Whether that is the right key
//! is for an attestation report to say, before anything else is sent.

use std::io::{self, Read, Write};
use std::ops::DerefMut;
use std::sync::Arc;

use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::sign;
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    ClientConfig, ClientConnection, ConnectionCommon, DigitallySignedStruct, DistinguishedName,
    Error, ServerConfig, ServerConnection, SideData, SignatureScheme, StreamOwned,
};

use crate::keys::{KEY_INFO, PrivateKey, PublicKey};

pub type Client<T> = StreamOwned<ClientConnection, T>;
pub type Server<T> = StreamOwned<ServerConnection, T>;

/// Returns the stream and the server's key.
pub fn connect<T: Read + Write>(key: &PrivateKey, link: T) -> io::Result<(Client<T>, PublicKey)> {
    let start = || {
        let config = ClientConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyHolder))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(shown(
                key,
            )?)));
        // An address, because that is never sent.
        ClientConnection::new(config.into(), ServerName::from(std::net::Ipv4Addr::UNSPECIFIED))
    };
    handshake(start().map_err(io::Error::other)?, link)
}

/// Returns the stream and the client's key.
pub fn accept<T: Read + Write>(key: &PrivateKey, link: T) -> io::Result<(Server<T>, PublicKey)> {
    let start = || {
        let mut config = ServerConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(Arc::new(AnyHolder))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(shown(key)?)));
        config.send_tls13_tickets = 0;
        ServerConnection::new(config.into())
    };
    handshake(start().map_err(io::Error::other)?, link)
}

#[allow(
    deprecated,
    reason = "it is not post-quantum, and neither are the reports that it rests on"
)]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn shown(key: &PrivateKey) -> Result<Arc<CertifiedKey>, Error> {
    let info = key.public().info();
    Ok(CertifiedKey::new(vec![info.into()], sign::any_eddsa_type(&key.pkcs8().into())?).into())
}

fn handshake<C, S, T>(mut tls: C, mut link: T) -> io::Result<(StreamOwned<C, T>, PublicKey)>
where
    C: DerefMut<Target = ConnectionCommon<S>>,
    S: SideData,
    T: Read + Write,
{
    while tls.is_handshaking() {
        tls.complete_io(&mut link)?;
    }
    let info = tls.peer_certificates().and_then(<[_]>::first);
    let peer = info.and_then(|info| info.strip_prefix(KEY_INFO)?.try_into().ok());
    let peer = peer.ok_or_else(|| io::Error::other("the peer showed no Ed25519 key"))?;
    Ok((StreamOwned::new(tls, link), PublicKey(peer)))
}

/// Accepts whoever signs the handshake with the key that they show.
#[derive(Debug)]
struct AnyHolder;

/// The methods that the two verifier traits have in common.
macro_rules! proof_of_holding {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(Error::General("only TLS 1.3 is spoken".into()))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &key[..].into(), signature, &algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for AnyHolder {
    proof_of_holding!();

    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for AnyHolder {
    proof_of_holding!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::thread;

    use super::*;

    #[test]
    fn each_end_learns_the_others_key() {
        let [operator, guest] = [(); 2].map(|()| PrivateKey::generate().unwrap());
        let (near, far) = UnixStream::pair().unwrap();
        thread::scope(|scope| {
            let server = scope.spawn(|| accept(&guest, far).unwrap());
            let (mut client, server_key) = connect(&operator, near).unwrap();
            client.write_all(b"hello").unwrap();
            let (mut server, client_key) = server.join().unwrap();
            let mut heard = [0; 5];
            server.read_exact(&mut heard).unwrap();
            assert_eq!((client_key, server_key), (operator.public(), guest.public()));
            assert_eq!(&heard, b"hello");
        });
    }
}
