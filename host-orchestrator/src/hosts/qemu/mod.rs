//! Plain QEMU on this machine. A guest is one process, and a few files in its folder.

mod arguments;
mod bridge;
mod monitor;
mod passt;
mod process;
mod survey;

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use cfx_formats::document::Document;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

pub use self::arguments::arguments;
use self::monitor::Monitor;
pub(super) use self::passt::{finding as passt_finding, require as require_passt};
use self::process::Process;
pub(super) use self::survey::{Version, judge_qemu};
use super::guest::{self, Custody, Instance, LONGEST_CONSOLE, Place};
use super::{Backend, Device, Error, Guest, Handle, Link, Machine, Network, Survey, network};
use crate::guest::persist;
use crate::system::interrupt::{self, POLL_INTERVAL};
use crate::system::janitor::{Cleanup, Janitor, ProcessGroup};
use crate::system::tool;

const QEMU: &str = "qemu-system-x86_64";
const PACKAGE: &str = "qemu-system-x86";

/// The serial console, and QEMU's own complaints.
const CONSOLE: &str = "console.log";
const AGENT_SOCKET: &str = "agent.sock";
const MONITOR_SOCKET: &str = "monitor.sock";
const DISK: &str = "disk.img";
/// Names the process whose files these are.
const OWNER: &str = "qemu.json";

/// How long QEMU may take to set a machine up, on an overloaded host.
const PATIENCE: Duration = Duration::from_secs(120);

/// How long other clients may fill the queue of one of its sockets.
const QUEUE_PATIENCE: Duration = Duration::from_secs(20);

/// QEMU closes its sockets a moment before it ends.
const EXIT_DELAY: Duration = Duration::from_secs(2);

pub(super) struct Qemu;

impl Backend for Qemu {
    fn survey(&self) -> Survey {
        Survey { findings: survey::findings(), ..Survey::default() }
    }

    fn launch(&self, machine: &Machine, _: &Survey, folder: &Path) -> Result<Guest, Error> {
        if owner(folder).map_or(Ok(false), |it| it.is_alive()).map_err(Error::Process)? {
            return Err(Error::Occupied(folder.into()));
        }
        // QEMU would not say why it cannot have a port.
        let ports = match &machine.network {
            Network::Link(link) => link.ports(machine.ports),
            _ => network::free_here(machine.ports)?,
        };
        let disk = blank_disk(&folder.join(DISK), machine.disk_bytes())?;
        let console = fresh_console(folder).map_err(Error::at(folder))?;
        let (passt, socket) = match &machine.network {
            Network::Passt => Some(passt::start(&ports, &console)?).unzip(),
            Network::Link(Link { device: Device::Bridge(name), .. }) => {
                (None, Some(bridge::join(name)?))
            }
            _ => (None, None),
        };
        let mut command = Command::new(QEMU);
        command
            .args(arguments(machine)?)
            .current_dir(folder)
            .stdin(socket.map_or_else(Stdio::null, Stdio::from));
        command.stdout(console.try_clone().map_err(Error::at(folder))?).stderr(console);
        let qemu = ProcessGroup::spawn(&mut command)
            .map_err(|cause| tool::Error::starting(&command, PACKAGE, cause))?;
        let identify = |group: &ProcessGroup| Process::of_child(group.id()).map_err(Error::Process);
        let launched = Launched {
            folder: folder.into(),
            process: identify(&qemu)?,
            passt: passt.as_ref().map(identify).transpose()?,
        };
        launched.claim_folder().map_err(Error::at(folder))?;
        let forwards = launched.start().map_err(|error| launched.with_console(error))?;
        let ports = match machine.network {
            Network::Slirp { .. } => network::published(machine.ports, &forwards)?,
            _ => ports,
        };
        let processes = [qemu].into_iter().chain(passt).collect::<Vec<_>>();
        let (simulated, place) = (machine.mode.is_simulated(), Place::Qemu(launched));
        Ok(Guest {
            handle: Handle { simulated, ports, place },
            custody: Box::new((processes, disk)),
        })
    }
}

/// Removes what an earlier guest left, and opens the console for appending.
fn fresh_console(folder: &Path) -> io::Result<File> {
    [OWNER, AGENT_SOCKET, MONITOR_SOCKET, CONSOLE]
        .iter()
        .try_for_each(|it| remove(&folder.join(it)))?;
    File::options().append(true).create_new(true).open(folder.join(CONSOLE))
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|it| if it.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(it) })
}

fn owner(folder: &Path) -> Option<Process> {
    Process::from_json(&fs::read(folder.join(OWNER)).ok()?).ok()
}

fn blank_disk(path: &Path, bytes: Option<u64>) -> Result<Option<Cleanup>, Error> {
    remove(path).map_err(Error::at(path))?;
    let Some(bytes) = bytes else { return Ok(None) };
    let removal = Cleanup::by(Janitor::for_folder(path).map_err(Error::at(path))?);
    File::create_new(path).and_then(|file| file.set_len(bytes)).map_err(Error::at(path))?;
    Ok(Some(removal))
}

impl Custody for (Vec<ProcessGroup>, Option<Cleanup>) {
    fn release(self: Box<Self>) {
        let (processes, disk) = *self;
        disk.into_iter().for_each(Cleanup::call_off);
        processes.into_iter().for_each(ProcessGroup::keep);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Launched {
    folder: PathBuf,
    process: Process,
    passt: Option<Process>,
}

impl Launched {
    fn claim_folder(&self) -> io::Result<()> {
        fs::write(self.folder.join(OWNER), self.process.to_json().map_err(io::Error::other)?)
    }

    fn owns_folder(&self) -> bool {
        owner(&self.folder).as_ref() == Some(&self.process)
    }

    /// QEMU starts paused. Its monitor answers once the whole machine is set up. Returns the table
    /// of its own network stack.
    fn start(&self) -> Result<String, Error> {
        let start = Instant::now();
        let socket = loop {
            match self.open(MONITOR_SOCKET) {
                Err(_) if self.is_up()? && start.elapsed() < PATIENCE => {
                    interrupt::sleep(POLL_INTERVAL)?;
                }
                opened => break opened.map_err(Error::Monitor)?,
            }
        };
        let mut monitor = Monitor::over(socket, PATIENCE).map_err(Error::Monitor)?;
        let forwards = monitor.ask_as_human(network::LIST_FORWARDS).map_err(Error::Monitor)?;
        monitor.resume().map_err(Error::Monitor)?;
        Ok(forwards)
    }

    fn with_console(&self, error: Error) -> Error {
        match error {
            Error::Monitor(_)
                if self.process.ends_within(EXIT_DELAY).unwrap_or(false)
                    || !self.is_up().unwrap_or(true) =>
            {
                Error::Ended { console: guest::ending(self.console()) }
            }
            other => other,
        }
    }

    fn open(&self, socket: &str) -> io::Result<UnixStream> {
        // A socket's address holds 108 bytes, and the folder's path may be longer.
        let folder = File::open(&self.folder)?;
        let address =
            SocketAddrUnix::new(format!("/proc/self/fd/{}/{socket}", folder.as_raw_fd()))?;
        let socket = rustix::net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        // A QEMU that does not run accepts nobody, and once its queue is full `connect` waits this long.
        let socket = UnixStream::from(socket);
        socket.set_write_timeout(Some(POLL_INTERVAL))?;
        persist(QUEUE_PATIENCE, || Ok(rustix::net::connect(&socket, &address)?))?;
        Ok(socket)
    }
}

impl Instance for Launched {
    fn is_up(&self) -> Result<bool, Error> {
        // A guest cannot get its network back.
        let mut processes = self.passt.iter().chain([&self.process]);
        processes.try_fold(true, |all, it| Ok(all && it.is_alive()?)).map_err(Error::Process)
    }

    fn connect(&self) -> Result<UnixStream, Error> {
        if self.is_up()? {
            self.open(AGENT_SOCKET).map_err(Error::Connect)
        } else {
            Err(Error::Down)
        }
    }

    fn console(&self) -> Result<Vec<u8>, Error> {
        if !self.owns_folder() {
            return Err(Error::Down);
        }
        let (path, mut bytes) = (self.folder.join(CONSOLE), Vec::new());
        let read = File::open(&path).and_then(|mut file| {
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LONGEST_CONSOLE)))?;
            file.take(LONGEST_CONSOLE).read_to_end(&mut bytes)
        });
        read.map(|_| bytes).map_err(Error::at(&path))
    }

    fn destroy(&self) -> Result<(), Error> {
        [&self.process]
            .into_iter()
            .chain(&self.passt)
            .try_for_each(Process::kill)
            .map_err(Error::Process)?;
        if !self.owns_folder() {
            return Ok(());
        }
        // The owner goes last, so that a second try removes the rest.
        let files = [DISK, AGENT_SOCKET, MONITOR_SOCKET, CONSOLE, OWNER];
        files
            .iter()
            .try_for_each(|it| remove(&self.folder.join(it)))
            .map_err(Error::at(&self.folder))
    }
}
