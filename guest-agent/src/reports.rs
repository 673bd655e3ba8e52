//! The socket at which the workload gets reports over data of its own.
//!
//! A client sends its data, closes its sending side, and reads one [`WorkloadReport`].

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::Duration;

use cfx_formats::document::Document;
use cfx_formats::production::{Quote, WorkloadReport};

pub const SOCKET: &str = "/run/attest.sock";
/// Where the container sees it.
pub const PATH: &str = "/.cfx/attest.sock";

const MOST_BYTES: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(10);
/// Hosts ration reports, and the operator's sessions need some.
const INTERVAL: Duration = Duration::from_millis(100);

pub fn offer(quote: impl Fn(&[u8]) -> io::Result<Quote> + Send + 'static) -> io::Result<()> {
    let listener = UnixListener::bind(SOCKET)?;
    fs::set_permissions(SOCKET, Permissions::from_mode(0o666))?;
    thread::Builder::new().spawn(move || {
        for client in listener.incoming() {
            // It only fails for a client that has left.
            let _ = client.and_then(|client| answer(&client, &quote));
            thread::sleep(INTERVAL);
        }
    })?;
    Ok(())
}

fn answer(mut client: &UnixStream, quote: impl Fn(&[u8]) -> io::Result<Quote>) -> io::Result<()> {
    client.set_read_timeout(Some(PATIENCE))?;
    client.set_write_timeout(Some(PATIENCE))?;
    let mut data = Vec::new();
    let outcome = match client.take(MOST_BYTES as u64 + 1).read_to_end(&mut data) {
        Ok(..=MOST_BYTES) => quote(&data).map_err(|error| error.to_string()),
        Ok(_) => Err(format!("the data may have at most {MOST_BYTES} bytes")),
        Err(_) => Err("close the sending side of the socket after the data".into()),
    };
    let report = WorkloadReport { error: outcome.clone().err(), quote: outcome.ok() };
    client.write_all(&report.to_json_line().map_err(io::Error::other)?)
}
