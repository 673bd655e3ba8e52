//! A libvirt URI that names a QEMU host.

use std::fmt::Display;
use std::net::IpAddr;

use fluent_uri::encoding::{EStr, Encoder};
use serde::{Deserialize, Serialize};

use crate::hosts::Error;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Uri {
    text: String,
    is_ssh: bool,
    /// Empty for this machine.
    pub(super) host: String,
    pub(super) user: Option<String>,
    pub(super) port: Option<u16>,
    parameters: Vec<(String, String)>,
}

impl Uri {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let refuse = |flaw: &dyn Display| Error::Uri { uri: text.into(), flaw: flaw.to_string() };
        let uri = fluent_uri::Uri::parse(text).map_err(|flaw| refuse(&flaw))?;
        let scheme = uri.scheme().as_str();
        let (driver, transport) = scheme.split_once('+').unwrap_or((scheme, ""));
        if driver != "qemu" {
            return Err(refuse(&"cfx needs libvirt's QEMU driver"));
        }
        // An embedded driver lives and dies with one client.
        let is_daemon = matches!(uri.path().as_str(), "/system" | "/session");
        let authority = uri.authority().filter(|_| is_daemon);
        let authority = authority.ok_or_else(|| refuse(&"its path must be /system or /session"))?;
        let pairs = uri.query().into_iter().flat_map(|query| query.split('&'));
        let pairs = pairs.filter_map(|pair| pair.split_once('='));
        Ok(Self {
            text: text.into(),
            is_ssh: transport == "ssh",
            host: authority.host().trim_matches(['[', ']']).into(),
            user: authority.userinfo().map(decoded),
            port: authority.port_to_u16().map_err(|flaw| refuse(&flaw))?,
            parameters: pairs.map(|(name, value)| (decoded(name), decoded(value))).collect(),
        })
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// A name for this machine counts as remote too: it may be one end of a tunnel.
    pub fn is_remote(&self) -> bool {
        !self.host.is_empty()
    }

    /// As far as the name tells. With a port, even this machine's name may lead into a tunnel.
    pub fn is_this_machine(&self) -> bool {
        let first_label = |name: &str| name.split('.').next().unwrap_or(name).to_ascii_lowercase();
        let own = first_label(&rustix::system::uname().nodename().to_string_lossy());
        let is_own = match self.host.parse::<IpAddr>() {
            Ok(address) => address.is_loopback(),
            Err(_) => ["localhost", &own].contains(&&*first_label(&self.host)),
        };
        !self.is_remote() || is_own && self.port.is_none_or(|port| port == 22)
    }

    pub fn check_ports_in_reach(&self) -> Result<(), Error> {
        if self.is_remote() && !self.is_ssh {
            return Err(Error::PortsOutOfReach(self.host.clone()));
        }
        Ok(())
    }

    pub(super) fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.iter().rfind(|it| it.0 == name).map(|it| it.1.as_str())
    }

    pub(super) fn failure(&self, said: impl Display) -> Error {
        Error::Libvirt { uri: self.text.clone(), said: said.to_string() }
    }
}

fn decoded<E: Encoder>(text: &EStr<E>) -> String {
    text.decode().into_string_lossy().into()
}

impl TryFrom<String> for Uri {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        Self::parse(&text)
    }
}

impl From<Uri> for String {
    fn from(uri: Uri) -> Self {
        uri.text
    }
}
