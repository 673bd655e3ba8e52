//! What a guest's firewall lets in and out, and the guest's own address.

use std::fmt;
use std::net::Ipv4Addr;
use std::num::NonZeroU16;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The guest's gateway. On a private network that is the loopback of the guest's host.
pub const HOST_NAME: &str = "host.cfx.internal";

/// Stands for the host's own name server on a private network.
pub const PRIVATE_DNS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
pub const PRIVATE_GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);

/// A card with this hardware address is on a private network whose host has chosen other addresses for
/// those two, and tells them by DHCP.
pub const ASKING_CARD: &str = "52:55:0a:00:02:0f";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Firewall {
    pub open: Vec<(Protocol, u16)>,
    pub egress: Vec<Route>,
    /// Where the agent looks names up, unless at the network's usual server.
    pub dns: Option<Target>,
}

/// The workload may connect to `asked`, and then reaches `reached`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub asked: Target,
    pub reached: Target,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        if self.is_tcp() { "tcp" } else { "udp" }
    }

    pub fn is_tcp(&self) -> bool {
        *self == Self::Tcp
    }

    /// What follows a port's number.
    pub fn suffix(self) -> &'static str {
        if self.is_tcp() { "" } else { "/udp" }
    }

    /// Takes `/tcp` or `/udp` off the end of `text`.
    pub fn split(text: &str) -> (&str, Self) {
        match text.strip_suffix("/udp") {
            Some(rest) => (rest, Self::Udp),
            None => (text.strip_suffix("/tcp").unwrap_or(text), Self::Tcp),
        }
    }
}

/// `HOST:PORT`, with `/udp` unless it is TCP.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Target {
    pub host: Host,
    pub port: NonZeroU16,
    pub protocol: Protocol,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    /// In lower case, without a final dot.
    Name(String),
    Address(Ipv4Addr),
}

impl Target {
    /// Whether it is at [`HOST_NAME`], whose address depends on the guest's network.
    pub fn is_host(&self) -> bool {
        matches!(&self.host, Host::Name(name) if name == HOST_NAME)
    }
}

impl TryFrom<String> for Target {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const EXPECTED: &str = "expected \"HOST:PORT\" or \"HOST:PORT/udp\", with a DNS name or an \
                                IPv4 address, and a port from 1 to 65535";
        let text = text.trim().to_ascii_lowercase();
        let (text, protocol) = Protocol::split(&text);
        let (host, port) = text.split_once(':').ok_or(EXPECTED)?;
        let name = host.strip_suffix('.').unwrap_or(host);
        let is_label = |label: &str| {
            let is_allowed = |it: char| it.is_ascii_alphanumeric() || it == '-' || it == '_';
            (1..64).contains(&label.len()) && label.chars().all(is_allowed)
        };
        let is_name = name.len() < 254
            && name.split('.').all(is_label)
            && !name.chars().all(|it| it.is_ascii_digit() || it == '.');
        let host = match host.parse::<Ipv4Addr>() {
            Ok(address) if !address.is_loopback() && !address.is_unspecified() => {
                Host::Address(address)
            }
            Err(_) if !is_name => return Err(EXPECTED),
            Err(_) if name != "localhost" => Host::Name(name.into()),
            _ => return Err("that is the guest itself; its host's loopback is host.cfx.internal"),
        };
        Ok(Self { host, port: port.parse().map_err(|_| EXPECTED)?, protocol })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Name(name) => name.fmt(formatter)?,
            Host::Address(address) => address.fmt(formatter)?,
        }
        write!(formatter, ":{}{}", self.port, self.protocol.suffix())
    }
}

impl From<Target> for String {
    fn from(target: Target) -> Self {
        target.to_string()
    }
}

/// `ADDRESS/PREFIX`
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subnet {
    pub address: Ipv4Addr,
    pub prefix: u8,
}

impl Subnet {
    pub fn mask(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(!u32::MAX.checked_shr(self.prefix.into()).unwrap_or(0))
    }

    pub fn contains(self, other: Ipv4Addr) -> bool {
        self.address & self.mask() == other & self.mask()
    }
}

impl FromStr for Subnet {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('/').and_then(|(a, p)| a.parse().ok().zip(p.parse().ok()));
        let subnet = parts.map(|(address, prefix)| Self { address, prefix });
        subnet
            .filter(|it| (1..32).contains(&it.prefix))
            .ok_or("write an IPv4 address with the length of its prefix, such as 192.0.2.10/24")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub subnet: Subnet,
    pub gateway: Option<Ipv4Addr>,
}

impl Interface {
    /// That of a guest that is alone on a network which its host translates.
    pub const PRIVATE: Self = Self {
        subnet: Subnet { address: Ipv4Addr::new(10, 0, 2, 15), prefix: 24 },
        gateway: Some(PRIVATE_GATEWAY),
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_has_one_spelling() {
        let read = |text: &str| Target::try_from(text.to_owned()).map(String::from);
        assert_eq!(read(" DB.Example.:5432/TCP").unwrap(), "db.example:5432");
        assert_eq!(read("192.0.2.1:123/udp").unwrap(), "192.0.2.1:123/udp");
        for bad in ["db", "db:0", "https://db:1", "[::1]:1", "*.a:1", "a b:1", "1.2.3:1", "a;b:1"] {
            assert!(read(bad).unwrap_err().contains("HOST:PORT"), "{bad}");
        }
        for own in ["localhost:1", "127.0.0.1:1"] {
            assert!(read(own).unwrap_err().contains(HOST_NAME));
        }
    }
}
