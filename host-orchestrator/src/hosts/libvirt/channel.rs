//! A socket whose other end is the agent's port, through a libvirt stream.
//!
//! Most of libvirt's calls block and ignore Ctrl-C, so threads make them. The threads end when either side
//! closes; there is no half-closed state.

use std::ffi::CString;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use cfx_formats::agent::PORT_NAME;

use super::Uri;
use super::library::{Connection, Fault, Stream};
use crate::hosts::Error;
use crate::system::interrupt::{self, POLL_INTERVAL};
use crate::system::tool::last_lines;

/// How long another client may keep the channel.
const TURN_PATIENCE: Duration = Duration::from_secs(60);
const PATIENCE: Duration = Duration::from_secs(90);

/// How often an idle stream is looked at.
const IDLE_INTERVAL: Duration = Duration::from_millis(2);

/// Below the 256 KiB that every libvirt takes in one message.
const CHUNK: usize = 128 << 10;

pub fn open(uri: &Uri, domain: &str) -> Result<UnixStream, Error> {
    let text = |text: &str| CString::new(text).map_err(|cause| Error::Connect(cause.into()));
    let (address, domain, port) = (text(uri.as_str())?, text(domain)?, text(PORT_NAME)?);
    let (ours, theirs) = UnixStream::pair().map_err(Error::Connect)?;
    let (tell, told) = mpsc::channel();
    let serve = move || {
        let opened = Connection::to_domain(&address, &domain).and_then(|connection| {
            let stream = in_turn(|| connection.open_channel(&port))?;
            // If nobody listens any more, our end of the socket is closed too.
            let _ = tell.send(Ok(()));
            relay(&stream, &theirs);
            Ok(())
        });
        let _ = tell.send(opened);
    };
    thread::Builder::new().spawn(serve).map_err(Error::Connect)?;

    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        interrupt::check()?;
        match told.recv_timeout(POLL_INTERVAL) {
            Ok(Ok(())) => return Ok(ours),
            Ok(Err(Fault::Down)) => return Err(Error::Down),
            Ok(Err(Fault::Busy(said) | Fault::Other(said))) => {
                return Err(uri.failure(last_lines(said.as_bytes())));
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    Err(Error::Connect(io::ErrorKind::TimedOut.into()))
}

fn in_turn<T>(attempt: impl Fn() -> Result<T, Fault>) -> Result<T, Fault> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(Fault::Busy(_)) if start.elapsed() < TURN_PATIENCE => thread::sleep(POLL_INTERVAL),
            done => return done,
        }
    }
}

fn relay(stream: &Stream, socket: &UnixStream) {
    let is_closed = AtomicBool::new(false);
    thread::scope(|scope| {
        let receiver = thread::Builder::new().spawn_scoped(scope, || {
            from_guest(stream, socket, &is_closed);
            let _ = socket.shutdown(Shutdown::Both);
        });
        if receiver.is_ok() {
            to_guest(socket, stream);
        }
        let _ = socket.shutdown(Shutdown::Both);
        is_closed.store(true, Ordering::Relaxed);
    });
    stream.finish();
}

fn from_guest(stream: &Stream, mut socket: &UnixStream, is_closed: &AtomicBool) {
    let mut buffer = vec![0; CHUNK];
    while !is_closed.load(Ordering::Relaxed) {
        match stream.receive(&mut buffer) {
            Some([]) => thread::sleep(IDLE_INTERVAL),
            Some(bytes) if socket.write_all(bytes).is_ok() => {}
            _ => return,
        }
    }
}

fn to_guest(mut socket: &UnixStream, stream: &Stream) {
    let mut buffer = vec![0; CHUNK];
    loop {
        let mut bytes = match socket.read(&mut buffer) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => return,
            Ok(count) => &buffer[..count],
        };
        while !bytes.is_empty() {
            let Some(count) = stream.send(bytes) else { return };
            bytes = &bytes[count..];
        }
    }
}
