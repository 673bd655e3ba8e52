//! The sockets that accept connections. Asking the kernel, unlike connecting, does not disturb a server.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::{fs, io};

use cfx_formats::agent::Listeners;

const TCP_LISTENING: &str = "0A";
const UNIX_LISTENING: &str = "00010000";

pub fn list() -> io::Result<Listeners> {
    let (tcp, unix) = (fs::read_to_string("/proc/net/tcp")?, fs::read("/proc/net/unix")?);
    Ok(Listeners {
        tcp: tcp.lines().filter_map(tcp_listener).collect(),
        unix: String::from_utf8_lossy(&unix).lines().filter_map(unix_listener).collect(),
    })
}

fn tcp_listener(line: &str) -> Option<SocketAddrV4> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, _, TCP_LISTENING, ..] = fields[..] else { return None };
    let (address, port) = local.split_once(':')?;
    let address = Ipv4Addr::from(u32::from_str_radix(address, 16).ok()?.to_ne_bytes());
    Some(SocketAddrV4::new(address, u16::from_str_radix(port, 16).ok()?))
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
        let address =
            SocketAddrV4::new(Ipv4Addr::LOCALHOST, sockets.0.local_addr().unwrap().port());
        let listed = || list().map(|all| (all.tcp.contains(&address), all.unix.contains(&path)));
        assert_eq!(listed().unwrap(), (true, true));
        drop(sockets);
        assert_eq!(listed().unwrap(), (false, false));
    }
}
