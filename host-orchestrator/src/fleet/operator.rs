//! The operator's key, which signs releases and opens sessions. Guests obey nothing else.

use std::fs;
use std::path::PathBuf;

use cfx_channel::keys::PrivateKey;

use super::Error;
use super::state::{State, files};
use crate::system::environment;

const FILE_NAME: &str = "operator.key";

/// The key in `CFX_OPERATOR_KEY`, or else the state's own, which is made on first use.
pub fn key(state: &State) -> Result<PrivateKey, Error> {
    let named = environment::variable("CFX_OPERATOR_KEY").map(PathBuf::from);
    let path = named.clone().unwrap_or_else(|| state.folder().join(FILE_NAME));
    // A new key would hide the loss of the one that the recorded guests obey.
    if named.is_none() && !path.exists() && !state.has_guests()? {
        let pem = pem::Pem::new("PRIVATE KEY", PrivateKey::generate()?.pkcs8());
        files::write_once(&path, pem::encode(&pem).as_bytes())?;
    }
    let bytes = fs::read(&path).map_err(|cause| Error::NoKey { path: path.clone(), cause })?;
    let der = pem::parse(&bytes).map_or(bytes, pem::Pem::into_contents);
    PrivateKey::from_pkcs8(&der).map_err(|cause| Error::at(&path)(std::io::Error::other(cause)))
}
