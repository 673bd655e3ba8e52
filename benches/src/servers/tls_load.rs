//! A bounded HTTPS load for a server on loopback. Every response is checked.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use cfxctl::system::interrupt;
use openssl::ssl::{Ssl, SslContext, SslMethod, SslStream, SslVersion};

pub static PAGE: [u8; 1024] = [b'p'; 1024];

/// Runs [`exercise`].
pub const CLIENT: &str = "OURSELVES exercise PORT COUNT";

/// Enough that the server always has a request waiting.
pub const CONNECTIONS: u32 = 32;
/// A handshake costs the client as much as the server, so one thread would leave the server idle.
pub const HANDSHAKING_THREADS: u32 = 4;
/// Long enough for a server under analysis.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Load {
    context: SslContext,
    port: u16,
}

/// Each path runs often enough for the profile to show its usual case.
pub fn exercise(port: u16, handshakes_per_thread: u32) -> Result<()> {
    let load = Load::new(port)?;
    load.handshakes(handshakes_per_thread)?;
    let mut connections = [load.connect()?, load.connect()?];
    requests(&mut connections, 60)
}

impl Load {
    pub fn new(port: u16) -> Result<Self> {
        let mut context = SslContext::builder(SslMethod::tls_client())?;
        context.set_min_proto_version(Some(SslVersion::TLS1_3))?;
        context.set_ciphersuites("TLS_AES_256_GCM_SHA384")?;
        context.set_groups_list("X25519")?;
        Ok(Self { context: context.build(), port })
    }

    /// Offers no session, so the handshake is a full one.
    pub fn connect(&self) -> Result<Connection> {
        interrupt::check()?;
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(Connection(Ssl::new(&self.context)?.connect(socket)?))
    }

    /// Each thread makes `count` connections, and one request on each.
    pub fn handshakes(&self, count: u32) -> Result<()> {
        let work = || (0..count).try_for_each(|_| requests(&mut [self.connect()?], 1));
        thread::scope(|scope| {
            let threads = Vec::from_iter((0..HANDSHAKING_THREADS).map(|_| scope.spawn(work)));
            threads
                .into_iter()
                .try_for_each(|it| it.join().map_err(|_| anyhow!("a client died"))?)
        })
    }
}

/// `count` requests on each connection, with one always under way on all of them.
pub fn requests(connections: &mut [Connection], count: u32) -> Result<()> {
    connections.iter_mut().try_for_each(Connection::ask)?;
    for _ in 1..count {
        connections.iter_mut().try_for_each(|it| it.receive().and_then(|()| it.ask()))?;
    }
    connections.iter_mut().try_for_each(Connection::receive)
}

pub struct Connection(SslStream<TcpStream>);

impl Connection {
    fn ask(&mut self) -> Result<()> {
        Ok(self.0.write_all(b"GET /page HTTP/1.1\r\nHost: localhost\r\n\r\n")?)
    }

    fn receive(&mut self) -> Result<()> {
        let (mut response, mut length) = ([0; 2 * PAGE.len()], 0);
        while !response[..length].ends_with(&PAGE) {
            let more = self.0.read(&mut response[length..])?;
            length += more;
            let shown = || String::from_utf8_lossy(&response[..length.min(40)]);
            ensure!(
                more > 0 && response.starts_with(b"HTTP/1.1 200"),
                "the server sent {:?}",
                shown()
            );
        }
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.0.shutdown();
    }
}
