//! Starts QEMU, and says what became of it.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use cfx_formats::agent::PORT_NAME;
use cfx_formats::enrollment::PublishedPort;
use cfx_formats::frames::FrameError;
use cfx_formats::workload::Port;

use super::agent::{Agent, SOCKET};
use super::{BootFiles, Error};
use crate::interrupt::{self, POLL_INTERVAL};
use crate::janitor::ProcessGroup;
use crate::tool::{self, last_lines};

const QEMU: &str = "qemu-system-x86_64";
const PACKAGE: &str = "qemu-system-x86";

/// The serial console, and QEMU's own complaints.
const CONSOLE: &str = "console.log";

/// QEMU closes its socket a moment before it ends.
const EXIT_DELAY: Duration = Duration::from_millis(500);

pub struct Machine<'a> {
    pub files: &'a BootFiles,
    pub memory_mib: u64,
    pub cpus: u16,
    pub ports: &'a [PublishedPort],
    pub boot_timeout: Duration,
}

/// A running QEMU, which ends with this value unless it is kept.
pub struct Guest {
    qemu: ProcessGroup,
    folder: PathBuf,
}

impl Guest {
    /// Returns once the agent answers. `folder` gets the guest's socket and console. QEMU never reads
    /// `held`, but keeps it open for as long as it runs.
    pub fn boot(machine: &Machine, folder: &Path, held: Stdio) -> Result<(Self, Agent), Error> {
        let _ = fs::remove_file(folder.join(SOCKET));
        File::create(folder.join(CONSOLE))?;
        let console = File::options().append(true).open(folder.join(CONSOLE))?;
        let mut command = command(machine);
        command.current_dir(folder).stdin(held).stdout(console.try_clone()?).stderr(console);
        let qemu = ProcessGroup::spawn(&mut command)
            .map_err(|cause| tool::Error::starting(&command, PACKAGE, cause))?;
        let mut guest = Self { qemu, folder: folder.into() };
        match guest.greet(machine.boot_timeout) {
            Ok(agent) => Ok((guest, agent)),
            Err(Error::Link(FrameError::Io(cause))) if cause.kind() == io::ErrorKind::TimedOut => {
                let seconds = machine.boot_timeout.as_secs();
                Err(Error::BootTimeout { seconds, console: Self::console(folder) })
            }
            Err(error) => Err(guest.explain(error)),
        }
    }

    fn greet(&mut self, patience: Duration) -> Result<Agent, Error> {
        let start = Instant::now();
        loop {
            let left = patience.saturating_sub(start.elapsed());
            match Agent::connect(&self.folder) {
                Ok(mut agent) => return agent.hello(left).map(|()| agent),
                Err(error) if self.qemu.try_wait()?.is_some() => return Err(error),
                Err(_) if left.is_zero() => {
                    return Err(FrameError::Io(io::ErrorKind::TimedOut.into()).into());
                }
                Err(_) => interrupt::sleep(POLL_INTERVAL)?,
            }
        }
    }

    /// Adds the end of the console to a failure of the link.
    pub fn explain(&mut self, error: Error) -> Error {
        if !matches!(error, Error::Link(_)) || interrupt::sleep(EXIT_DELAY).is_err() {
            return error;
        }
        let console = Self::console(&self.folder);
        match self.qemu.try_wait() {
            Ok(Some(status)) => Error::Ended { status, console },
            _ => Error::Broken { cause: Box::new(error), console },
        }
    }

    /// A clause that quotes the end of the console of the guest in `folder`.
    pub fn console(folder: &Path) -> String {
        match last_lines(&fs::read(Self::console_file(folder)).unwrap_or_default()) {
            end if end.is_empty() => "its console is empty".into(),
            end => format!("its console ends with:\n  {end}"),
        }
    }

    pub fn console_file(folder: &Path) -> PathBuf {
        folder.join(CONSOLE)
    }

    pub fn pid(&self) -> u32 {
        self.qemu.id()
    }

    pub fn keep(self) {
        self.qemu.keep();
    }
}

pub fn check_installed() -> Result<(), Error> {
    tool::run(Command::new(QEMU).arg("--version"), PACKAGE, |_| {})?;
    Ok(())
}

/// Gives each port a free one of this machine: the one that it asks for if `as_asked`, else any.
pub fn publish(ports: &[Port], as_asked: bool) -> Result<Vec<PublishedPort>, Error> {
    let reserve = |port: &Port| {
        let asked = port.host.filter(|_| as_asked).map_or(0, u16::from);
        TcpListener::bind((Ipv4Addr::LOCALHOST, asked))
            .map_err(|cause| Error::Port { port: asked, cause })
    };
    let reserved = ports.iter().map(reserve).collect::<Result<Vec<_>, _>>()?;
    let published = |(port, listener): (&Port, &TcpListener)| {
        Ok(PublishedPort { guest: port.guest.get(), host: listener.local_addr()?.port() })
    };
    ports.iter().zip(&reserved).map(published).collect()
}

/// Options name the guest's files relative to its folder. So no comma in a path can end a value, and
/// no depth of folders can overflow a socket address.
fn command(machine: &Machine) -> Command {
    let forward =
        |port: &PublishedPort| format!(",hostfwd=tcp:127.0.0.1:{}-:{}", port.host, port.guest);
    let forwards: String = machine.ports.iter().map(forward).collect();
    let mut qemu = Command::new(QEMU);
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
        .args(["-machine", "q35", "-accel", "tcg", "-cpu", "max,la57=off"])
        .args(["-m", &format!("{}M", machine.memory_mib), "-smp", &machine.cpus.to_string()])
        .arg("-kernel")
        .arg(&machine.files.kernel)
        .arg("-initrd")
        .arg(&machine.files.initramfs)
        .args(["-append", "console=ttyS0 panic=-1"])
        .args(["-chardev", &format!("file,id=console,path={CONSOLE},append=on")])
        .args(["-serial", "chardev:console"])
        .args(["-chardev", &format!("socket,id=agent,path={SOCKET},server=on,wait=off")])
        .args(["-device", "virtio-serial-pci,max_ports=2"])
        .args(["-device", &format!("virtserialport,chardev=agent,name={PORT_NAME}")])
        .args(["-netdev", &format!("user,id=net,restrict=on,ipv6=off{forwards}")])
        .args(["-device", "virtio-net-pci,netdev=net,romfile="]);
    qemu
}
