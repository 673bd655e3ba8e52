//! The values of `ports`, `egress` and `guest.dns`.

use std::net::Ipv4Addr;
use std::num::NonZeroU16;

use serde::Deserialize;

use super::Stage;
use crate::enrollment::PublishedPort;
use crate::network::{Host, Protocol, Route, Target};

/// A port of the workload, and where production publishes it.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Port {
    pub guest: NonZeroU16,
    /// Any free port if absent.
    pub host: Option<NonZeroU16>,
    pub address: Ipv4Addr,
    pub protocol: Protocol,
}

impl Port {
    /// Staging leaves production's ports free, since both may run on one host.
    pub fn asked(&self, stage: Stage) -> PublishedPort {
        let any = PublishedPort { protocol: self.protocol, ..PublishedPort::any(self.guest.get()) };
        match stage {
            Stage::Staging => any,
            Stage::Production => {
                PublishedPort { host: self.host.map_or(0, u16::from), address: self.address, ..any }
            }
        }
    }
}

impl TryFrom<toml::Value> for Port {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        const EXPECTED: &str = "expected a port from 1 to 65535, \"HOST_PORT:GUEST_PORT\" or \
                                \"IPV4_ADDRESS:HOST_PORT:GUEST_PORT\", with /udp unless it is TCP";
        let text = match value {
            toml::Value::Integer(number) => number.to_string(),
            toml::Value::String(text) => text.trim().to_ascii_lowercase(),
            _ => return Err(EXPECTED),
        };
        let (text, protocol) = Protocol::split(&text);
        let number = |digits: &str| digits.parse().map_err(|_| EXPECTED);
        let (address, host, guest) = match Vec::from_iter(text.split(':'))[..] {
            [guest] => (None, None, guest),
            [host, guest] => (None, Some(host), guest),
            [address, "", guest] => (Some(address), None, guest),
            [address, host, guest] => (Some(address), Some(host), guest),
            _ => return Err(EXPECTED),
        };
        Ok(Self {
            guest: number(guest)?,
            host: host.map(number).transpose()?,
            address: address.map_or(Ok(Ipv4Addr::LOCALHOST), str::parse).map_err(|_| EXPECTED)?,
            protocol,
        })
    }
}

/// One entry of `egress`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Egress {
    production: Option<Target>,
    staging: Option<Target>,
}

impl Egress {
    /// A release has one command and one environment, so staging asks for production's target too.
    pub fn route(&self, stage: Stage) -> Option<Route> {
        let reached = if stage == Stage::Staging { &self.staging } else { &self.production };
        let reached = reached.clone()?;
        Some(Route { asked: self.production.clone().unwrap_or_else(|| reached.clone()), reached })
    }
}

impl TryFrom<toml::Value> for Egress {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        const EXPECTED: &str =
            "expected \"HOST:PORT\", or { production = \"HOST:PORT\", staging = \"HOST:PORT\" }";
        let target = |value: toml::Value| match value {
            toml::Value::String(text) => Target::try_from(text),
            _ => Err(EXPECTED),
        };
        let toml::Value::Table(mut table) = value else {
            let both = Some(target(value)?);
            return Ok(Self { production: both.clone(), staging: both });
        };
        let mut take = |key| table.remove(key).map(target).transpose();
        let (production, staging) = (take("production")?, take("staging")?);
        match (&production, &staging) {
            _ if !table.is_empty() => Err(EXPECTED),
            (None, None) => Err(EXPECTED),
            (Some(one), Some(other)) if one.protocol != other.protocol => {
                Err("one target is TCP and the other UDP")
            }
            _ => Ok(Self { production, staging }),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct NameServer(pub Target);

impl TryFrom<String> for NameServer {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (text, port) = (text.trim(), if text.contains(':') { "" } else { ":53" });
        let server = Target::try_from(format!("{text}{port}/udp")).ok();
        server.filter(|it| it.is_host() || matches!(it.host, Host::Address(_))).map(Self).ok_or(
            "expected an IPv4 address, or host.cfx.internal for the host's loopback, with :PORT \
             unless it is 53",
        )
    }
}
