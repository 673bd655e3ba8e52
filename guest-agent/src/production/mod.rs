//! A production guest: it obeys one operator, inside TLS, and runs only what they have signed.

mod disk;
mod mapper;
mod report;
mod running;
mod session;
mod volume;

use std::convert::Infallible;
use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fs, io, thread};

use cfx_channel::binding;
use cfx_channel::keys::PrivateKey;
use cfx_channel::tunnel::Tunnel;
use cfx_formats::production::Quote;

use self::report::Processor;
use self::running::{Running, Staged};
use crate::context::Context;
use crate::network::Network;
use crate::port::RECONNECT_INTERVAL;
use crate::reports;

/// What outlives a session.
struct Guest {
    /// Made at boot. It never leaves the guest, so a report that names it names this boot.
    key: PrivateKey,
    witness: Shared<Witness>,
    network: Network,
    /// From the first report. Reports are rationed, so strangers are then turned away without one.
    host_data: Option<Vec<u8>>,
    /// That of the last order that was accepted.
    serial: u64,
    running: Shared<Option<Running>>,
    /// The server that was in service before, with its files. Its disk is the other half.
    fallback: Option<Arc<Staged>>,
}

/// Makes reports, one at a time. It has a lock of its own, since a readiness check may ask for one.
struct Witness {
    processor: Processor,
    /// The release that runs. It changes only while no container exists.
    release: Option<String>,
}

impl Witness {
    fn quote(&self, data: &[u8; 64]) -> io::Result<Quote> {
        let (report, certificate_table) = self.processor.report(data)?;
        Ok(Quote { report, certificate_table, release: self.release.clone() })
    }
}

struct Shared<T>(Arc<Mutex<T>>);

impl<T> Shared<T> {
    fn new(value: T) -> Self {
        Self(Arc::new(value.into()))
    }

    fn share(&self) -> Self {
        Self(Arc::clone(&self.0))
    }

    fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn serve(port: &File) -> io::Result<Infallible> {
    // The host reads the console, and can cause the oops that would print a workload's registers on it.
    // An oops raises every other level.
    fs::write("/proc/sys/kernel/printk", "0").cannot("silence the kernel")?;
    let processor = Processor::find().cannot("reach the secure processor")?;
    let mut guest = Guest {
        key: PrivateKey::generate().map_err(io::Error::other)?,
        witness: Shared::new(Witness { processor, release: None }),
        network: Network::closed()?,
        host_data: None,
        serial: 0,
        running: Shared::new(None),
        fallback: None,
    };
    let (witness, supervised) = (guest.witness.share(), guest.running.share());
    reports::offer(move |data| {
        let witness = witness.lock();
        witness.quote(&binding::workload_data(data, witness.release.as_deref().unwrap_or_default()))
    })?;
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
