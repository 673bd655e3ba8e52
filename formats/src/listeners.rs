//! The sockets that accept connections. Asking the kernel, unlike connecting, does not disturb a server.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::{fs, io};

use serde::{Deserialize, Serialize};

const TCP_LISTENING: &str = "0A";
const UDP_UNCONNECTED: &str = "07";
const UNIX_LISTENING: &str = "00010000";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listeners {
    pub tcp: Vec<SocketAddr>,
    pub udp: Vec<SocketAddr>,
    /// Those that were bound by an absolute path.
    pub unix: Vec<PathBuf>,
}

impl Listeners {
    /// Those of the caller's network namespace.
    pub fn now() -> io::Result<Self> {
        let bound = |table: &str, state| {
            let four = fs::read_to_string(format!("/proc/net/{table}"))?;
            // A kernel may be built without IPv6.
            let six = fs::read_to_string(format!("/proc/net/{table}6")).unwrap_or_default();
            io::Result::Ok(
                four.lines().chain(six.lines()).filter_map(|it| local(it, state)).collect(),
            )
        };
        let unix = fs::read("/proc/net/unix")?;
        Ok(Self {
            tcp: bound("tcp", TCP_LISTENING)?,
            udp: bound("udp", UDP_UNCONNECTED)?,
            unix: String::from_utf8_lossy(&unix).lines().filter_map(unix_listener).collect(),
        })
    }

    pub fn on_port(&self, port: u16) -> impl Iterator<Item = &SocketAddr> {
        self.tcp.iter().filter(move |address| address.port() == port)
    }
}

/// The address of the socket on this line, if it is in `state`.
fn local(line: &str, state: &str) -> Option<SocketAddr> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, _, found, ..] = fields[..] else { return None };
    let (address, port) = local.split_once(':').filter(|_| found == state)?;
    // The kernel prints the address as little-endian words of 32 bits.
    let mut bytes = hex::decode(address).ok()?;
    bytes.chunks_mut(4).for_each(<[u8]>::reverse);
    let address = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let address = address.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}

fn unix_listener(line: &str) -> Option<PathBuf> {
    let (fields, path) = line.split_at(line.find(" /")?);
    (fields.split_whitespace().nth(3)? == UNIX_LISTENING).then(|| path[1..].into())
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn sockets_are_listed_while_they_listen() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a socket");
        let sockets =
            (TcpListener::bind("127.0.0.1:0").unwrap(), UnixListener::bind(&path).unwrap());
        let address = sockets.0.local_addr().unwrap();
        let listed =
            || Listeners::now().map(|all| (all.tcp.contains(&address), all.unix.contains(&path)));
        assert_eq!(listed().unwrap(), (true, true));
        drop(sockets);
        assert_eq!(listed().unwrap(), (false, false));
    }

    #[test]
    fn an_ipv6_listener_is_read() {
        let line =
            "0: 00000000000000000000000001000000:20FB 00000000000000000000000000000000:0000 0A";
        assert_eq!(local(line, TCP_LISTENING), "[::1]:8443".parse().ok());
    }
}
