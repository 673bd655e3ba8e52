//! The process of a pod: it launches one guest, relays its agent's port, and tells `serve` of it.
//!
//! It is part of the host, and so holds no secret and decides nothing.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use cfx_channel::keys;
use cfx_formats::document::Document;
use cfx_formats::enrollment::{Health, PublishedPort};
use cfx_formats::pods::{self, Admission, Announcement, ClaimedDisk};
use cfx_formats::volume::disk_mib;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use super::Error;
use super::commands::arguments::RunPod;
use super::launch::{Launch, Place};
use super::revision::{INITRAMFS, KERNEL};
use super::serve::{first_line, listen, receive};
use super::simulator::Simulator;
use super::state::{self, files};
use crate::guest::BootFiles;
use crate::hosts::{self, Handle, Host, Mode, Storage};
use crate::system::interrupt;
use crate::terminal::{self, progress};

pub const FIRMWARE: &str = "firmware";
pub const READY: &str = "ready";
pub const LEAVE: &str = "leave";

const WHILE_WAITING: Duration = Duration::from_secs(1);
const WHILE_HEALTHY: Duration = Duration::from_secs(10);
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
/// The agent serves one client at a time, so none may stay silent for good.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);

/// `pod.json`, beside the kernel, the initramfs and the firmware.
#[derive(Serialize, Deserialize)]
pub struct PodFile {
    /// The workload's id.
    pub workload: String,
    pub launch: Launch,
    /// Only for a simulated guest.
    pub simulator: Option<Simulator>,
}

impl PodFile {
    pub const NAME: &str = "pod.json";
}

impl Document for PodFile {
    const KIND: &'static str = "pod's description";
    const VERSION: u32 = 1;
}

pub fn run(options: &RunPod) -> Result<(), Error> {
    let RunPod { guest: folder, name, address, scratch, .. } = options;
    state::check_name(name)?;
    let PodFile { workload, launch, simulator } =
        files::read_document(&folder.join(PodFile::NAME))?;
    let firmware = std::path::absolute(folder.join(FIRMWARE))?;
    let mode = match (&simulator, launch.platform.clone()) {
        (Some(_), platform) => Mode::Simulated { firmware: platform.map(|_| firmware) },
        (None, Some((_, vcpu_type))) => Mode::Snp { firmware, vcpu_type },
        (None, None) => return Err(Error::Damaged(folder.join(PodFile::NAME))),
    };
    let (host, ready, leave) = (Host::open(None)?, scratch.join(READY), scratch.join(LEAVE));
    // They are left from the container's last start, if they are there.
    let _ = [&ready, &leave].map(fs::remove_file);
    let volumes = &launch.shape.volumes;
    let storage = volumes.iter().map(|volume| provide(options.volumes.as_deref(), volume));
    let storage = storage.collect::<Result<Vec<_>, _>>()?;
    let at_pod =
        |port: &PublishedPort| PublishedPort { host: port.guest, address: *address, ..*port };
    let place = Place {
        network: host.private_network()?,
        ports: launch.shape.ports.iter().map(at_pod).collect(),
        storage: storage.clone(),
        folder: scratch.clone(),
        simulator,
        host,
        mode,
    };
    let guest = launch.boot(
        name,
        place,
        BootFiles { kernel: folder.join(KERNEL), initramfs: folder.join(INITRAMFS) },
    )?;

    let (listener, handle) = (listen((*address, 0).into())?, guest.handle().clone());
    let (port, boot) = (listener.local_addr()?.port(), u64::from_ne_bytes(keys::random()?));
    thread::Builder::new().spawn(move || {
        receive(&listener, |client| {
            let handle = handle.clone();
            drop(thread::Builder::new().spawn(move || relay(&client, &handle)));
        });
    })?;
    let announcement = |leaving| {
        let disks =
            storage.iter().zip(volumes).map(|(disk, (_, size_mib))| describe(disk, *size_mib));
        let (name, workload, disks) =
            (name.clone(), workload.clone(), disks.collect::<Result<_, _>>()?);
        Ok::<_, Error>(Announcement { name, workload, port, boot, disks, leaving })
    };
    let (mut last, mut due) = (String::new(), Instant::now());
    // Kubernetes ends a pod with a signal.
    while interrupt::sleep(WHILE_WAITING / 4).is_ok() {
        if !guest.handle().is_up()? {
            return Err(Error::Failed(format!(
                "the guest is down; {}",
                guest.handle().console_ending()
            )));
        }
        if leave.exists() {
            let _ = fs::remove_file(&ready);
            // Only the operator can stop the workload. While `serve` is away, the pod's end is a power cut.
            while let Ok(Admission { health: Some(_) }) = announce(options, &announcement(true)?) {
                let _ = interrupt::sleep(WHILE_WAITING / 4);
            }
            fs::remove_file(&leave).map_err(Error::at(&leave))?;
            // Ending now would cut Kubernetes's hook short.
            let _ = interrupt::sleep(Duration::MAX);
            break;
        }
        if Instant::now() < due {
            continue;
        }
        // While `serve` is away, the pod stays as ready as it was.
        let answer = announce(options, &announcement(false)?);
        let is_healthy = matches!(answer, Ok(Admission { health: Some(Health::Healthy) }));
        match &answer {
            Ok(_) if is_healthy => fs::write(&ready, "").map_err(Error::at(&ready))?,
            Ok(_) => drop(fs::remove_file(&ready)),
            Err(_) => {}
        }
        due = Instant::now() + if is_healthy { WHILE_HEALTHY } else { WHILE_WAITING };
        let news = match &answer {
            Ok(Admission { health: Some(health) }) => format!("{name}: {}", health.name()),
            Ok(_) => "serve does not offer this workload to pods".into(),
            Err(error) => format!("cannot reach serve at {}: {error}", options.serve),
        };
        match answer {
            _ if news == last => {}
            Ok(admission) if options.json => terminal::write(&admission.to_json_line()?)?,
            _ => progress::line(&news),
        }
        last = news;
    }
    Ok(())
}

/// Makes the volume's disk in `folder`, or grows it.
fn provide(folder: Option<&Path>, (path, size_mib): &(PathBuf, u32)) -> Result<Storage, Error> {
    let missing = || Error::Unfit(format!("the volume {} needs --volumes DIR", path.display()));
    let disk = Storage {
        serial: pods::serial(path),
        pool: None,
        folder: folder.ok_or_else(missing)?.into(),
    };
    if !disk.exists()? {
        disk.create(disk_mib(*size_mib))?;
        files::sync_folder(&disk.file()).map_err(Error::at(&disk.folder))?;
    }
    disk.grow(disk_mib(*size_mib))?;
    Ok(disk)
}

/// dm-integrity writes its superblock, at the start, before all else.
fn describe(disk: &Storage, size_mib: u32) -> Result<ClaimedDisk, Error> {
    let (path, mut start) = (disk.file(), [0; 512]);
    File::open(&path).and_then(|mut it| it.read_exact(&mut start)).map_err(Error::at(&path))?;
    Ok(ClaimedDisk { serial: disk.serial.clone(), size_mib, blank: start == [0; 512] })
}

/// From the pod's own address, to which `serve` connects back.
fn announce(options: &RunPod, announcement: &Announcement) -> Result<Admission, Error> {
    let server = options.serve.to_socket_addrs()?.find(SocketAddr::is_ipv4);
    let server = server.ok_or_else(|| Error::Unfit("it has no IPv4 address".into()))?;
    let connect = || {
        let socket = rustix::net::socket_with(
            AddressFamily::INET,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let socket = TcpStream::from(socket);
        socket.set_write_timeout(Some(CONNECT_PATIENCE))?;
        rustix::net::bind(&socket, &SocketAddr::from((options.address, 0)))?;
        rustix::net::connect(&socket, &server)?;
        io::Result::Ok(socket)
    };
    let mut socket = connect()?;
    socket.write_all(&announcement.to_json_line()?)?;
    Ok(Admission::from_json(&first_line(&socket)?)?)
}

fn relay(client: &TcpStream, guest: &Handle) -> io::Result<()> {
    client.set_read_timeout(Some(LONGEST_SILENCE))?;
    client.set_nodelay(true)?;
    // One that only asks whether the pod is there need not disturb the agent.
    if client.peek(&mut [0])? == 0 {
        return Ok(());
    }
    let (client, agent) =
        (hosts::as_stream(client.try_clone()?), guest.connect().map_err(io::Error::other)?);
    agent.set_write_timeout(Some(LONGEST_SILENCE))?;
    thread::scope(|scope| {
        for (mut from, mut to) in [(&client, &agent), (&agent, &client)] {
            scope.spawn(move || {
                // However one direction ends, the session is over.
                let _ = io::copy(&mut from, &mut to);
                let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
            });
        }
    });
    Ok(())
}
