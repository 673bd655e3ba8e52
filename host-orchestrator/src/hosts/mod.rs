//! The machines that run guests: this one under plain QEMU, or any that libvirt reaches.
//!
//! ```text
//! Host::launch(Machine) ──▶ Guest ──▶ Handle ──▶ is_up, connect, console, destroy
//! ```
//!
//! Nothing here knows what a guest runs, or what is said over the agent's port.

mod choice;
mod firmware;
mod guest;
pub mod libvirt;
mod machine;
mod network;
pub mod qemu;
mod relayed;
mod remedies;
mod storage;

use std::io;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cfx_formats::doctor::Finding;

pub use self::choice::{HostOptions, asks_to_simulate, mode};
pub use self::firmware::{FIRMWARE_REMEDY, check_firmware, named_firmware};
pub use self::guest::{Guest, Handle};
pub use self::machine::{
    EARLY_CONSOLE, MOST_STORAGE, Machine, Mode, USUAL_VCPU_TYPE, command_line, memory_mib_for,
};
pub use self::network::{Device, Link, LocalPorts, Network};
pub use self::relayed::{Relayed, as_stream};
pub use self::storage::Storage;
use crate::system::interrupt::Interrupted;
use crate::system::tool;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{uri:?} is no URI of a host: {flaw}; use qemu:///system or qemu+ssh://HOST/system")]
    Uri { uri: String, flaw: String },
    #[error(
        "{host} cannot launch SEV-SNP guests ({lacks}); `{doctor}` says how to get what it lacks. For \
         an emulated guest, which protects nothing, pass --simulate, set CFX_SIMULATE=1, or put \
         guest.simulate = true in the workload"
    )]
    NoSnp { host: String, lacks: String, doctor: String },
    #[error("{host} cannot launch guests: {found}; {remedy}")]
    Unfit { host: String, found: String, remedy: String },
    #[error("CFX_SIMULATE is {0:?}; set it to 1 or 0")]
    SimulateVariable(String),
    #[error(
        "{0} would run the guest beside the operator's key and the production files, which its host \
         must not see; name another machine with --connect qemu+ssh://HOST/system. If you trust this \
         one with them, put attestation.trust_local_host = true in the workload"
    )]
    KeysOnHost(String),
    #[error(
        "{path} (SHA-256 {sha256}) is not cfx's firmware, and other builds let the host boot its own \
         code unmeasured"
    )]
    ForeignFirmware { path: PathBuf, sha256: String },
    #[error(transparent)]
    Build(Box<crate::guest::Error>),
    #[error("guest.vcpu_type: {0}")]
    VcpuType(cfx_attestation::measure::Error),
    #[error("guest.cpus is {0}, and the guest kernel runs at most {most}", most = machine::MOST_CPUS)]
    Cpus(u16),
    #[error("{cause}\n  -> {remedy}")]
    Explained { cause: Box<Error>, remedy: &'static str },
    #[error(transparent)]
    Firmware(#[from] cfx_attestation::measure::Error),
    #[error("{0}; {FIRMWARE_REMEDY}")]
    UnusableFirmware(Box<Error>),
    #[error("the guest's {what} cannot be {value:?}")]
    Setting { what: &'static str, value: String },
    #[error("cannot use {path}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error("a guest runs in {0} already")]
    Occupied(PathBuf),
    #[error(
        "cannot publish port {port} on {address}: {cause}; stop what listens there, or change it in `ports`"
    )]
    Port { port: u16, address: Ipv4Addr, cause: io::Error },
    #[error(
        "cannot join the bridge {name}: {said}; it needs `allow {name}` in /etc/qemu/bridge.conf, and \
         qemu-bridge-helper needs CAP_NET_ADMIN"
    )]
    Bridge { name: String, said: String },
    #[error("QEMU does not say where it published port {0}")]
    Unpublished(u16),
    #[error(
        "the guest's ports are on 127.0.0.1 of {0}, where `port` and `host` exercises cannot reach \
         them; connect through qemu+ssh://, or use `client` exercises"
    )]
    PortsOutOfReach(String),
    #[error("ssh cannot forward the guest's ports from {uri}: {said}")]
    Tunnel { uri: String, said: String },
    #[error("QEMU ended; {console}")]
    Ended { console: String },
    #[error("QEMU's monitor: {0}")]
    Monitor(io::Error),
    #[error("cannot control QEMU's process: {0}")]
    Process(io::Error),
    #[error("libvirt at {uri}: {said}")]
    Libvirt { uri: String, said: String },
    #[error("the guest is a pod of Kubernetes; {0}")]
    Pod(&'static str),
    #[error("the guest is down")]
    Down,
    #[error("cannot reach the guest's agent: {0}")]
    Connect(io::Error),
    #[error(transparent)]
    Tool(#[from] tool::Error),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

impl Error {
    fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        let path = path.to_owned();
        |cause| Self::File { path, cause }
    }
}

/// A way to start guests.
trait Backend: Send + Sync {
    fn survey(&self) -> Survey;

    /// `machine` is valid, and `survey` found nothing that prevents it. `folder` is absolute.
    fn launch(&self, machine: &Machine, survey: &Survey, folder: &Path) -> Result<Guest, Error>;
}

/// What a host has and lacks.
#[derive(Default)]
struct Survey {
    findings: Vec<Finding>,
    /// Where libvirt keeps the guests' volumes.
    pool: Option<String>,
    /// Whether its libvirt cannot start passt. No such host has SEV-SNP guests.
    lacks_passt: bool,
}

pub struct Host {
    uri: Option<libvirt::Uri>,
    backend: Box<dyn Backend>,
    survey: OnceLock<Survey>,
}

impl Host {
    /// Without a libvirt URI, the host is this machine under plain QEMU. Nothing is contacted yet.
    pub fn open(uri: Option<&str>) -> Result<Self, Error> {
        let uri = uri.map(libvirt::Uri::parse).transpose()?;
        let backend: Box<dyn Backend> = match &uri {
            Some(uri) => Box::new(libvirt::Libvirt(uri.clone())),
            None => Box::new(qemu::Qemu),
        };
        Ok(Self { uri, backend, survey: OnceLock::new() })
    }

    pub fn uri(&self) -> Option<&str> {
        self.uri.as_ref().map(libvirt::Uri::as_str)
    }

    /// For messages.
    pub fn name(&self) -> &str {
        self.uri().unwrap_or("this machine")
    }

    /// Whether its guests would run on the machine that runs this process.
    pub fn is_this_machine(&self) -> bool {
        self.uri.as_ref().is_none_or(libvirt::Uri::is_this_machine)
    }

    /// Whether it is reached over a network, whichever machine that leads to.
    pub fn is_remote(&self) -> bool {
        self.uri.as_ref().is_some_and(libvirt::Uri::is_remote)
    }

    pub fn findings(&self) -> &[Finding] {
        &self.survey().findings
    }

    fn survey(&self) -> &Survey {
        self.survey.get_or_init(|| self.backend.survey())
    }

    /// Refuses if the host cannot launch guests of that kind.
    pub fn check(&self, simulated: bool) -> Result<(), Error> {
        let (host, findings) = (self.name().to_owned(), self.findings());
        crate::system::interrupt::check()?;
        if let Some(Finding { found, remedy, .. }) = findings.iter().find(|it| it.prevents(true)) {
            let (found, remedy) = (found.clone(), remedy.clone().unwrap_or_default());
            return Err(Error::Unfit { host, found, remedy });
        }
        let lacking = findings.iter().filter(|it| it.prevents(simulated));
        let lacks = Vec::from_iter(lacking.map(|it| it.subject.as_str())).join(", ");
        if lacks.is_empty() {
            return Ok(());
        }
        let option = self
            .uri()
            .map(|uri| format!(" --connect {}", crate::terminal::quoted(uri)))
            .unwrap_or_default();
        let (lacks, doctor) = (format!("lacking: {lacks}"), format!("cfxctl doctor{option}"));
        Err(Error::NoSnp { host, lacks, doctor })
    }

    /// Refuses if [`Handle::local_ports`] cannot work for this host's guests.
    pub fn check_ports_in_reach(&self) -> Result<(), Error> {
        self.uri.as_ref().map_or(Ok(()), libvirt::Uri::check_ports_in_reach)
    }

    /// The network for a production guest that has no link.
    pub fn private_network(&self) -> Result<Network, Error> {
        if self.uri.is_none() {
            qemu::require_passt()?;
        }
        // The guest's own firewall decides what leaves.
        Ok(if self.survey().lacks_passt {
            Network::Slirp { has_egress: true }
        } else {
            Network::Passt
        })
    }

    /// Whether [`Self::private_network`] would work. Nothing for a libvirt that can launch no guest, or
    /// does without passt.
    pub fn private_network_finding(&self) -> Result<Option<Finding>, Error> {
        let Some(uri) = &self.uri else { return qemu::passt_finding().map(Some) };
        let Survey { findings, lacks_passt, .. } = self.survey();
        let can_try = !lacks_passt && !findings.iter().any(|it| it.prevents(true));
        can_try.then(|| libvirt::passt_finding(uri)).transpose()
    }

    /// Where a new [`Storage`] goes.
    pub fn pool(&self) -> Result<Option<libvirt::Pool>, Error> {
        self.uri.as_ref().map(|uri| libvirt::Pool::of(uri, self.survey())).transpose()
    }

    /// Returns once the guest's processors run; the boot files are not needed after that. `folder`
    /// exists, and is this guest's alone until the guest is destroyed.
    pub fn launch(&self, machine: &Machine, folder: &Path) -> Result<Guest, Error> {
        machine.validate()?;
        self.check(machine.mode.is_simulated())?;
        let folder = std::path::absolute(folder).map_err(Error::at(folder))?;
        self.backend.launch(machine, self.survey(), &folder).map_err(remedies::explain)
    }
}
