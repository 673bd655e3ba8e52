//! A launched guest, and the handle by which a later process finds it.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use cfx_formats::enrollment::PublishedPort;
use serde::{Deserialize, Serialize};

use super::{Error, LocalPorts, Relayed, libvirt, qemu};
use crate::system::interrupt;
use crate::system::tool::last_lines;

/// The most of a console that is read.
pub(super) const LONGEST_CONSOLE: u64 = 16 << 20;

/// QEMU closes its socket a moment before it ends.
const EXIT_DELAY: Duration = Duration::from_millis(500);

/// What a back end does with a guest that it launched. [`Handle`] states the contracts.
pub(super) trait Instance {
    fn is_up(&self) -> Result<bool, Error>;
    fn connect(&self) -> Result<UnixStream, Error>;
    fn console(&self) -> Result<Vec<u8>, Error>;
    fn destroy(&self) -> Result<(), Error>;
}

/// Ends a guest and removes its volumes when it is dropped, or when `cfxctl` is killed.
pub(super) trait Custody: Send {
    fn release(self: Box<Self>);
}

/// A guest that ends with this value, or with this process, unless it is kept.
pub struct Guest {
    pub(super) handle: Handle,
    pub(super) custody: Box<dyn Custody>,
}

impl Guest {
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// For a guest that is never to be kept. Should it outlive this machine's processes, the first lease
    /// on its host after `duration` ends it.
    pub fn lease(&self, duration: Duration) -> Result<(), Error> {
        match &self.handle.place {
            Place::Libvirt(domain) => domain.lease(duration),
            Place::Qemu(_) | Place::Pod(_) => Ok(()),
        }
    }

    /// Record the handle first: from here on nothing else ends the guest.
    pub fn keep(self) -> Handle {
        self.custody.release();
        self.handle
    }
}

/// Names one launch for good: it never comes to mean a later guest of the same name or folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handle {
    pub simulated: bool,
    pub ports: Vec<PublishedPort>,
    pub(super) place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Place {
    Qemu(qemu::Launched),
    Libvirt(libvirt::Domain),
    Pod(Relayed),
}

impl Handle {
    fn instance(&self) -> &dyn Instance {
        match &self.place {
            Place::Qemu(launched) => launched,
            Place::Libvirt(domain) => domain,
            Place::Pod(relayed) => relayed,
        }
    }

    /// What [`super::Host::open`] was given.
    pub fn uri(&self) -> Option<&str> {
        match &self.place {
            Place::Qemu(_) | Place::Pod(_) => None,
            Place::Libvirt(domain) => Some(domain.pool.uri()),
        }
    }

    pub fn of_pod(agent: Relayed, ports: Vec<PublishedPort>, simulated: bool) -> Self {
        Self { simulated, ports, place: Place::Pod(agent) }
    }

    pub fn relayed(&self) -> Option<&Relayed> {
        if let Place::Pod(relayed) = &self.place { Some(relayed) } else { None }
    }

    pub fn is_pod(&self) -> bool {
        self.relayed().is_some()
    }

    /// Whether it is a process of this machine, so that [`Self::is_up`] costs next to nothing.
    pub fn is_local(&self) -> bool {
        matches!(self.place, Place::Qemu(_))
    }

    /// Fails if the host cannot be asked, which says nothing of the guest.
    pub fn is_up(&self) -> Result<bool, Error> {
        self.instance().is_up()
    }

    /// For a guest that has just fallen silent, and may be about to end.
    pub fn has_ended(&self) -> bool {
        interrupt::sleep(EXIT_DELAY).is_ok() && self.is_up().is_ok_and(|is_up| !is_up)
    }

    /// A stream to the agent's port. The port serves one client at a time, and the others wait: in
    /// this call under libvirt, and for their first answer under plain QEMU.
    pub fn connect(&self) -> Result<UnixStream, Error> {
        self.instance().connect()
    }

    /// The serial console, also once the guest is down, until it is destroyed.
    pub fn console(&self) -> Result<Vec<u8>, Error> {
        self.instance().console()
    }

    /// A clause that quotes the end of the console.
    pub fn console_ending(&self) -> String {
        ending(self.console())
    }

    /// Ends the guest at once and removes its files, but not its [`super::Storage`]. It may be repeated.
    pub fn destroy(&self) -> Result<(), Error> {
        self.instance().destroy()
    }

    /// Brings the published ports to 127.0.0.1 of this machine, for as long as the value lives.
    pub fn local_ports(&self) -> Result<LocalPorts, Error> {
        match &self.place {
            Place::Libvirt(domain) if domain.pool.uri.is_remote() && !self.ports.is_empty() => {
                libvirt::tunnel(&domain.pool.uri, &self.ports)
            }
            _ => Ok(LocalPorts { ports: self.ports.clone(), _tunnel: None }),
        }
    }
}

pub(super) fn ending(console: Result<Vec<u8>, Error>) -> String {
    match console.map(|bytes| last_lines(&bytes)) {
        Ok(end) if end.is_empty() => "its console is empty".into(),
        Ok(end) => format!("its console ends with:\n  {end}"),
        Err(error) => format!("its console cannot be read: {error}"),
    }
}
