//! Stands where a host does, between `cfxctl` and the socket of one of the test's guests.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;

/// Relays the one connection that `client` makes, and returns all its bytes. `tamper` gets each piece
/// of what the guest sends.
pub fn relay(
    guest: &Path,
    mut tamper: impl FnMut(&mut Vec<u8>) + Send,
    client: impl FnOnce(),
) -> Vec<u8> {
    // The folder's own path is too long for a socket's address.
    let folder = File::open(guest).unwrap();
    let [socket, real] =
        ["agent.sock", "real.sock"].map(|it| format!("/proc/self/fd/{}/{it}", folder.as_raw_fd()));
    fs::rename(&socket, &real).unwrap();
    let listener = UnixListener::bind(&socket).unwrap();
    let relayed = thread::scope(|scope| {
        let relaying = scope.spawn(|| {
            let (near, far) = (listener.accept().unwrap().0, UnixStream::connect(&real).unwrap());
            thread::scope(|scope| {
                let sent = scope.spawn(|| pump(&near, &far, |_| {}));
                [pump(&far, &near, &mut tamper), sent.join().unwrap()].concat()
            })
        });
        // A client that fails before it connects must not leave the relay waiting.
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(client));
        drop(UnixStream::connect(&socket));
        outcome.map(|()| relaying.join().unwrap())
    });
    fs::rename(&real, &socket).unwrap();
    relayed.unwrap()
}

fn pump(
    mut from: &UnixStream,
    mut to: &UnixStream,
    mut tamper: impl FnMut(&mut Vec<u8>),
) -> Vec<u8> {
    let (mut seen, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        let mut piece = buffer[..count].to_vec();
        tamper(&mut piece);
        seen.extend(&piece);
        if to.write_all(&piece).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
    seen
}
