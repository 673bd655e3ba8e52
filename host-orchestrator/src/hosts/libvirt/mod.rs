//! Any host that libvirt reaches. A guest is a transient domain, and volumes named after it.
//!
//! Everything travels over libvirt's own connection, so the host needs nothing of ours. `virsh` does
//! all that it can, because a process can be timed out, interrupted, and run by a janitor.

mod channel;
mod description;
mod lease;
mod library;
mod passt;
mod pool;
mod survey;
mod tunnel;
mod uri;
mod virsh;

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::{fs, io};

use cfx_formats::enrollment::PublishedPort;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

pub use self::description::{Volumes, description};
pub(super) use self::passt::finding as passt_finding;
pub use self::pool::Pool;
pub(super) use self::tunnel::tunnel;
pub(super) use self::uri::Uri;
use super::guest::{Custody, Instance, LONGEST_CONSOLE, Place};
use super::{Backend, Error, Guest, Handle, Machine, Network, Survey, network};
use crate::system::janitor::{Cleanup, Janitor};

const DESTROY: &str = include_str!("destroy.sh");
const CONSOLE: &str = "console";
const MOST_TRIES: u32 = 5;

pub(super) struct Libvirt(pub Uri);

impl Backend for Libvirt {
    fn survey(&self) -> Survey {
        survey::survey(&self.0)
    }

    fn launch(&self, machine: &Machine, survey: &Survey, folder: &Path) -> Result<Guest, Error> {
        let pool = Pool::of(&self.0, survey)?;
        let name = unique_name(machine.name).map_err(Error::Process)?;
        let domain = Domain { pool: pool.clone(), name };
        let janitor = Janitor::hire(DESTROY, &domain.identity().map(AsRef::as_ref));
        let custody = Box::new(Cleanup::by(janitor.map_err(Error::Process)?));

        let upload = |role, file| pool.upload(&domain.volume(role), file);
        let blank = |role, bytes| pool.create(&domain.volume(role), bytes);
        let volumes = Volumes {
            kernel: upload("kernel", &machine.files.kernel)?,
            initramfs: upload("initramfs", &machine.files.initramfs)?,
            firmware: machine.mode.firmware().map(|it| upload("firmware", it)).transpose()?,
            disk: machine.disk_bytes().map(|bytes| blank("disk", bytes)).transpose()?,
            console: blank(CONSOLE, 0)?,
            lasting: machine
                .storage
                .iter()
                .map(|it| pool.path(&it.name()))
                .collect::<Result<_, _>>()?,
        };
        let start = |machine: &Machine| {
            create(&self.0, &description(&domain.name, machine, &volumes)?, &[], folder)
        };
        let ports = match &machine.network {
            Network::Passt => with_free_ports(machine, start)?,
            Network::Link(link) => start(machine).map(|_| link.ports(machine.ports))?,
            Network::Slirp { .. } => {
                start(machine)?;
                let query = ["qemu-monitor-command", "--hmp", &domain.name, network::LIST_FORWARDS];
                match machine.ports {
                    [] => Vec::new(),
                    asked => network::published(asked, &virsh::ask(&self.0, &query)?)?,
                }
            }
        };
        let (simulated, place) = (machine.mode.is_simulated(), Place::Libvirt(domain));
        Ok(Guest { handle: Handle { simulated, ports, place }, custody })
    }
}

/// Starts a transient domain.
fn create(uri: &Uri, xml: &str, options: &[&str], folder: &Path) -> Result<String, Error> {
    let file = NamedTempFile::new_in(folder)
        .and_then(|mut file| file.write_all(xml.as_bytes()).map(|()| file))
        .map_err(Error::at(folder))?;
    virsh::run(virsh::command(uri, &["create", "--file"]).arg(file.path()).args(options), uri)
}

/// passt cannot pick a port itself, and does not start if one is taken.
fn with_free_ports(
    machine: &Machine,
    start: impl Fn(&Machine) -> Result<String, Error>,
) -> Result<Vec<PublishedPort>, Error> {
    let mut tries = 1;
    loop {
        let ports = network::likely_free(machine.ports).map_err(Error::Process)?;
        match start(&Machine { ports: &ports, ..machine.clone() }) {
            Err(Error::Libvirt { said, .. })
                if said.contains("passt") && ports != machine.ports && tries < MOST_TRIES =>
            {
                tries += 1;
            }
            started => return started.map(|_| ports),
        }
    }
}

/// Safe in a file's name and in `destroy.sh`, and the start of no other domain's name. The guest's own
/// name is the domain's title.
fn unique_name(name: &str) -> io::Result<String> {
    let plain = name.chars().filter(|it| it.is_ascii_alphanumeric() || *it == '-');
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty())?;
    Ok(format!("cfx-{}-{}", String::from_iter(plain.take(32)), hex::encode(random)))
}

impl Custody for Cleanup {
    fn release(self: Box<Self>) {
        self.call_off();
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Domain {
    #[serde(flatten)]
    pub pool: Pool,
    name: String,
}

impl Domain {
    /// The arguments of `destroy.sh`.
    fn identity(&self) -> [&str; 3] {
        [self.pool.uri(), &self.pool.name, &self.name]
    }

    fn volume(&self, role: &str) -> String {
        format!("{}.{role}", self.name)
    }
}

impl Instance for Domain {
    fn is_up(&self) -> Result<bool, Error> {
        Ok(virsh::ask(&self.pool.uri, &["list", "--name"])?.lines().any(|name| name == self.name))
    }

    fn connect(&self) -> Result<UnixStream, Error> {
        channel::open(&self.pool.uri, &self.name)
    }

    fn console(&self) -> Result<Vec<u8>, Error> {
        let copy = NamedTempFile::new().map_err(Error::at(&std::env::temp_dir()))?;
        let mut download = self.pool.on_volume("vol-download", &self.volume(CONSOLE));
        download.arg(format!("--length={LONGEST_CONSOLE}")).arg("--file").arg(copy.path());
        virsh::run(&mut download, &self.pool.uri)?;
        fs::read(copy.path()).map_err(Error::at(copy.path()))
    }

    fn destroy(&self) -> Result<(), Error> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", DESTROY, "cfx-destroy"]).args(self.identity());
        virsh::run(&mut shell, &self.pool.uri).map(drop)
    }
}
