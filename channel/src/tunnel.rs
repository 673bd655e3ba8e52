//! Sessions over a serial port, which has none: what one client left half sent or unread reaches the next.
//!
//! A packet is the magic, the session's number in 8 bytes, the payload's length in 2, and the payload.
//! An empty packet opens a session. Each end first sends enough zeros to complete any packet that the
//! other is still waiting for, and a reader skips whatever is not a packet of its session.

use std::io::{self, BufReader, Read, Write};

use crate::keys;

/// Its last byte is the version.
const MAGIC: [u8; 4] = *b"\xf5cT\x01";
const HEADER: usize = MAGIC.len() + 8 + 2;
const MAX_PAYLOAD: usize = 32 << 10;

type Session = [u8; 8];

pub struct Tunnel<P> {
    port: BufReader<P>,
    session: Session,
    /// A session that another client has opened in the midst of this one.
    successor: Option<Session>,
    unread: io::Cursor<Vec<u8>>,
}

impl<P: Read + Write> Tunnel<P> {
    /// It carries nothing until [`Self::open`] or [`Self::accept`].
    pub fn over(port: P) -> Self {
        let port = BufReader::with_capacity(2 * MAX_PAYLOAD, port);
        Self { port, session: Session::default(), successor: None, unread: io::Cursor::default() }
    }

    /// Starts a session, as the client.
    pub fn open(&mut self) -> io::Result<()> {
        self.begin(keys::random().map_err(io::Error::other)?)?;
        self.send(&[])
    }

    /// Waits for the next client's session.
    pub fn accept(&mut self) -> io::Result<()> {
        loop {
            match self.successor.take() {
                Some(session) => return self.begin(session),
                None => drop(self.receive()?),
            }
        }
    }

    pub fn port(&mut self) -> &mut P {
        self.port.get_mut()
    }

    fn begin(&mut self, session: Session) -> io::Result<()> {
        (self.session, self.unread) = (session, io::Cursor::default());
        self.port().write_all(&[0; HEADER + MAX_PAYLOAD])
    }

    fn send(&mut self, payload: &[u8]) -> io::Result<()> {
        let length = (payload.len() as u16).to_le_bytes();
        let packet = [&MAGIC[..], &self.session, &length, payload].concat();
        self.port().write_all(&packet)
    }

    /// Reads one packet, and returns its payload if it is this session's.
    fn receive(&mut self) -> io::Result<Vec<u8>> {
        let (mut window, mut session, mut length) = ([0; 4], Session::default(), [0; 2]);
        while window != MAGIC {
            window.rotate_left(1);
            self.port.read_exact(&mut window[3..])?;
        }
        self.port.read_exact(&mut session)?;
        self.port.read_exact(&mut length)?;
        let mut payload = match usize::from(u16::from_le_bytes(length)) {
            0 => {
                self.successor = Some(session);
                Vec::new()
            }
            length @ ..=MAX_PAYLOAD => vec![0; length],
            // The magic was a coincidence in the remains of another session.
            _ => Vec::new(),
        };
        self.port.read_exact(&mut payload)?;
        Ok(if session == self.session { payload } else { Vec::new() })
    }
}

impl<P: Read + Write> Read for Tunnel<P> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.position() == self.unread.get_ref().len() as u64 {
            if self.successor.is_some() {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            self.unread = io::Cursor::new(self.receive()?);
        }
        self.unread.read(buffer)
    }
}

impl<P: Read + Write> Write for Tunnel<P> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let payload = &bytes[..bytes.len().min(MAX_PAYLOAD)];
        if !payload.is_empty() {
            self.send(payload)?;
        }
        Ok(payload.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.port().flush()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    fn sent_by_a_client(message: &[u8]) -> Vec<u8> {
        let mut client = Tunnel::over(VecDeque::new());
        client.open().unwrap();
        client.write_all(message).unwrap();
        client.port().drain(..).collect()
    }

    #[test]
    fn a_client_is_heard_wherever_the_one_before_it_broke_off() {
        let (first, second) = (sent_by_a_client(&[7; MAX_PAYLOAD]), sent_by_a_client(b"second"));
        let opening = HEADER + MAX_PAYLOAD;
        for cut in (opening..opening + 3 * HEADER).chain([first.len() - 1, first.len()]) {
            let mut server = Tunnel::over(VecDeque::from([&first[..cut], &second].concat()));
            let mut heard = Vec::new();
            while server.accept().is_ok() {
                heard.clear();
                let _ = server.read_to_end(&mut heard);
            }
            assert_eq!(heard, b"second", "cut at {cut}");
        }
    }
}
