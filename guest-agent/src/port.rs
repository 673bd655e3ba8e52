//! The virtio-serial port to the host.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use cfx_formats::agent::PORT_NAME;

use crate::process::wait_until;

/// A port without a client reads as ended and cannot be waited on, so it is tried this often.
pub const RECONNECT_INTERVAL: Duration = Duration::from_millis(100);
const PORT_TIMEOUT: Duration = Duration::from_secs(60);

/// The kernel learns the port's name from the host, some time after it has started PID 1.
pub fn open() -> io::Result<File> {
    let find = || {
        let mut ports = fs::read_dir("/sys/class/virtio-ports").ok()?.flatten();
        let name = |port: &fs::DirEntry| fs::read_to_string(port.path().join("name"));
        ports.find(|port| name(port).is_ok_and(|name| name.trim() == PORT_NAME))
    };
    wait_until(PORT_TIMEOUT, || Ok(find().is_some()))?;
    let port = find().ok_or(io::ErrorKind::NotFound)?;
    File::options().read(true).write(true).open(Path::new("/dev").join(port.file_name()))
}
