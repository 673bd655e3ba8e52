//! A production guest: it obeys one operator, inside TLS, and runs only what they have signed.

mod disk;
mod mapper;
mod report;
mod running;
mod session;

use std::convert::Infallible;
use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fs, io, thread};

use cfx_channel::keys::PrivateKey;
use cfx_channel::tunnel::Tunnel;

use self::report::Processor;
use self::running::Running;
use crate::context::Context;
use crate::port::RECONNECT_INTERVAL;

/// What outlives a session.
struct Guest {
    /// Made at boot. It never leaves the guest, so a report that names it names this boot.
    key: PrivateKey,
    processor: Processor,
    /// From the first report. Reports are rationed, so strangers are then turned away without one.
    host_data: Option<Vec<u8>>,
    /// That of the last order that was accepted.
    serial: u64,
    running: Shared,
}

/// Shared with the thread that supervises it.
#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Option<Running>>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Option<Running>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn serve(port: &File) -> io::Result<Infallible> {
    // The host reads the console, and can cause the oops that would print a workload's registers on it.
    // An oops raises every other level.
    fs::write("/proc/sys/kernel/printk", "0").cannot("silence the kernel")?;
    let mut guest = Guest {
        key: PrivateKey::generate().map_err(io::Error::other)?,
        processor: Processor::find().cannot("reach the secure processor")?,
        host_data: None,
        serial: 0,
        running: Shared::default(),
    };
    let supervised = guest.running.clone();
    thread::Builder::new().spawn(move || {
        loop {
            supervised.lock().iter_mut().for_each(Running::supervise);
            thread::sleep(running::SUPERVISION_INTERVAL);
        }
    })?;

    let mut tunnel = Tunnel::over(port);
    loop {
        match tunnel.accept() {
            // A session only ever ends in an error, and the console is the host's to read.
            Ok(()) => drop(session::serve(&mut guest, &mut tunnel)),
            Err(_) => thread::sleep(RECONNECT_INTERVAL),
        }
    }
}
