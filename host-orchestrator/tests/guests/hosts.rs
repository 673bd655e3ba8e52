//! Both back ends keep the same promises.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use cfx_formats::agent::Request;
use cfx_formats::enrollment::PublishedPort;
use cfx_formats::network::{Firewall, Protocol};
use cfxctl::guest::{BootFiles, Build, greet};
use cfxctl::hosts::{Error, Handle, Host, Machine, Mode, Network};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::libvirtd::Libvirtd;
use crate::project::{Project, stuck_kernel};
use crate::snp::run_qemu;
use crate::waiting::eventually;

/// Markup, an option of QEMU's and a command, unless it stays text.
pub const AWKWARD: &str = "a,debug-threads=x </title>&amp; '\"$(é)";
const PATIENCE: Duration = Duration::from_secs(120);

pub fn machine(files: &BootFiles) -> Machine<'_> {
    Machine {
        name: AWKWARD,
        files,
        memory_mib: 192,
        cpus: 1,
        ports: const { &[PublishedPort::any(7), PublishedPort::any(80)] },
        network: Network::Slirp { has_egress: false },
        host_data: [0xfb; 32],
        disk_mib: Some(1024),
        storage: &[],
        extra_command_line: " cfx.note=<a>,&'b' ".into(),
        policy: 0x3_0000,
        mode: Mode::Simulated { firmware: None },
    }
}

/// Files that speak on the console at once, and start no agent.
pub fn stuck_files(project: &Project) -> BootFiles {
    project.write("kernel", stuck_kernel("stuck")).write("initramfs", "none");
    BootFiles { kernel: project.folder.join("kernel"), initramfs: project.folder.join("initramfs") }
}

fn console(guest: &Handle) -> String {
    String::from_utf8_lossy(&guest.console().unwrap()).into()
}

/// `volumes` lists the files that the host holds for guests.
pub fn check_life(host: &Host, project: &Project, volumes: impl Fn() -> Vec<PathBuf>) {
    let files = BootFiles::prepare(None, &project.folder.join("boot")).unwrap();
    let mode = Mode::Simulated { firmware: Some(Build::Firmware.obtain().unwrap()) };
    // As in an encrypted guest, every device's data passes through bounce buffers.
    let extra_command_line = machine(&files).extra_command_line + "swiotlb=force";
    let machine = Machine { mode, extra_command_line, memory_mib: 256, ..machine(&files) };
    let folder = project.folder.join("tmp");
    let guest = host.launch(&machine, &folder).unwrap();
    fs::remove_file(&files.initramfs).unwrap();
    let json = serde_json::to_string(guest.handle()).unwrap();
    let handle: Handle = serde_json::from_str(&json).unwrap();
    assert!(handle.simulated && handle.is_up().unwrap());
    assert_eq!(handle.uri(), host.uri());

    // Each client has the port to itself, and frees it by leaving.
    for _ in 0..3 {
        let mut agent = greet(&handle, PATIENCE).unwrap();
        for _ in 0..20 {
            assert_eq!(agent.listeners().unwrap().unix, [Path::new("/run/attest.sock")]);
        }
    }
    let said = console(&handle);
    assert!(
        said.contains(&format!(
            "Kernel command line: {} initrd=initrd\r\n",
            machine.command_line()
        )),
        "{said}"
    );
    assert!(said.contains("efi: EFI v2.7 by EDK II"), "{said}");
    assert!(said.contains("software IO TLB: area num"), "{said}");
    assert!(said.contains("[vda] 2097152 512-byte logical blocks"), "{said}");
    let sizes = volumes().into_iter().map(|path| path.metadata().unwrap());
    let disks = Vec::from_iter(sizes.filter(|it| it.len() == 1 << 30));
    assert!(matches!(&disks[..], [disk] if disk.blocks() < 1024), "{disks:?}");

    let open = vec![(Protocol::Tcp, 7)];
    let firewall = Request::OpenNetwork(Firewall { open, ..Firewall::default() });
    greet(&handle, PATIENCE).unwrap().order(&firewall, |_| Ok(())).unwrap();
    let local = handle.local_ports().unwrap();
    assert_eq!(Vec::from_iter(local.ports.iter().map(|port| port.guest)), [7, 80]);
    let [mut closed, mut open] = [1, 0]
        .map(|index| TcpStream::connect((Ipv4Addr::LOCALHOST, local.ports[index].host)).unwrap());
    // Only the guest's kernel can end a connection, since nothing listens there. What the host forwards
    // to another port than the firewall's does not get that far.
    open.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(open.read(&mut [0]).unwrap(), 0);
    closed.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    assert_eq!(closed.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);

    assert_eq!(guest.keep(), handle);
    let mut held = handle.connect().unwrap();
    for _ in 0..2 {
        handle.destroy().unwrap();
        assert!(!handle.is_up().unwrap());
        assert_eq!(volumes(), [] as [PathBuf; 0]);
    }
    eventually("the stream ends with the guest", || held.write_all(b"anyone?").is_err());
    assert!(matches!(handle.connect(), Err(Error::Down)));
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_guest_of_plain_qemu_is_launched_reached_read_and_destroyed() {
    let project = Project::plain();
    check_life(&Host::open(None).unwrap(), &project, || files_in(&project.folder.join("tmp")));
    assert_eq!(project.remains(), [] as [PathBuf; 0]);
}

#[test]
fn simulated_processors_share_one_thread() {
    let project = Project::plain();
    let files = stuck_files(&project);
    let machine = Machine { cpus: 3, ..machine(&files) };
    let threads = |removed| {
        let query = [json!({ "execute": "query-cpus-fast" })];
        let output = run_qemu(&project, &machine, removed, &query).stdout;
        let mut messages = serde_json::Deserializer::from_slice(&output).into_iter::<Value>();
        let cpus = messages.find_map(|it| it.unwrap()["return"].as_array().cloned()).unwrap();
        assert_eq!(cpus.len(), 3);
        BTreeSet::from_iter(cpus.iter().map(|cpu| cpu["thread-id"].as_u64().unwrap())).len()
    };
    assert_eq!([threads(""), threads(",thread=single")], [1, 3]);
}

#[test]
fn an_old_handle_does_not_reach_the_next_guest_in_its_folder() {
    let (project, host) = (Project::plain(), Host::open(None).unwrap());
    let (files, folder) = (stuck_files(&project), project.folder.join("tmp"));
    let first = host.launch(&machine(&files), &folder).unwrap();
    assert!(matches!(host.launch(&machine(&files), &folder), Err(Error::Occupied(_))));
    let old = first.handle().clone();
    drop(first);
    assert!(!old.is_up().unwrap() && !folder.join("disk.img").exists());

    let next = host.launch(&machine(&files), &folder).unwrap();
    old.destroy().unwrap();
    assert!(matches!(old.connect(), Err(Error::Down)));
    assert!(next.handle().is_up().unwrap() && folder.join("disk.img").exists());
}

#[test]
fn a_machine_that_cannot_be_is_refused() {
    let (project, host) = (Project::plain(), Host::open(None).unwrap());
    let files = stuck_files(&project);
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let ports =
        &[PublishedPort { host: taken.local_addr().unwrap().port(), ..PublishedPort::any(7) }];
    let snp = Mode::Snp { firmware: files.kernel.clone(), vcpu_type: "EPYC,sev=off".into() };
    for (machine, cause) in [
        (Machine { name: "a\nb", ..machine(&files) }, "name cannot be"),
        (Machine { extra_command_line: "a\rb".into(), ..machine(&files) }, "command line cannot"),
        (
            Machine { extra_command_line: "a".repeat(2048), ..machine(&files) },
            "command line cannot",
        ),
        (Machine { disk_mib: Some(0), ..machine(&files) }, "disk size cannot be"),
        (Machine { mode: snp, ..machine(&files) }, "vCPU type cannot be"),
        (Machine { ports, ..machine(&files) }, "cannot publish port"),
    ] {
        let error = host.launch(&machine, &project.folder.join("tmp")).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(project.remains(), [] as [PathBuf; 0]);
    }
}

/// One test, because a new libvirtd first spends seconds on probing QEMU.
#[test]
fn guests_of_libvirt_live_as_long_as_they_should_and_leave_nothing() {
    let (daemon, project) = (Libvirtd::without_pool(), Project::plain());
    crate::doctor::check_libvirt(&project, &daemon);
    let host = Host::open(Some(&daemon.uri)).unwrap();
    check_life(&host, &project, || daemon.volumes());
    check_namesakes(&host, &project, &daemon);
    crate::fleet::volumes::check_under_libvirt(&daemon);
    for signal in [Signal::INT, Signal::KILL] {
        check_interruption(&project, &daemon, signal);
    }
    project.write("kernel", "not a kernel");
    let mut harden = project.on_workload(&["harden", "--connect", &daemon.uri]);
    crate::project::assert_fails(&mut harden, 2, &["libvirt at", "qemu"]);
    assert!(daemon.is_empty());
}

fn check_namesakes(host: &Host, project: &Project, daemon: &Libvirtd) {
    let (files, folder) = (stuck_files(project), project.folder.join("tmp"));
    let [first, second] = [(); 2].map(|()| host.launch(&machine(&files), &folder).unwrap());
    // The first is forgotten, and its lease runs out. The second has none yet, and then a long one.
    first.lease(Duration::ZERO).unwrap();
    let old = first.keep();
    assert!(old.is_up().unwrap() && second.handle().is_up().unwrap());
    for hours in [1, 2] {
        second.lease(Duration::from_secs(hours * 3600)).unwrap();
    }
    assert!(!old.is_up().unwrap() && second.handle().is_up().unwrap());
    let [domain] = &daemon.domains()[..] else { panic!("one guest should be left") };
    assert_eq!(daemon.virsh(&["desc", "--title", domain]), AWKWARD);

    eventually("the guest speaks", || console(second.handle()) == "stuck");
    daemon.virsh(&["destroy", domain]);
    assert!(!second.handle().is_up().unwrap());
    assert_eq!(console(second.handle()), "stuck");
    drop(second);
    assert!(daemon.is_empty());
}

fn check_interruption(project: &Project, daemon: &Libvirtd, signal: Signal) {
    project.workload("command = ['id']\nguest.kernel = 'kernel'");
    let mut harden = project.on_workload(&["harden", "--connect", &daemon.uri]);
    let mut cfxctl = harden.process_group(0).stderr(Stdio::null()).spawn().unwrap();
    eventually("a guest starts", || !daemon.domains().is_empty());
    kill_process_group(Pid::from_child(&cfxctl), signal).unwrap();
    let status = cfxctl.wait().unwrap();
    if signal == Signal::INT {
        assert_eq!((status.code(), daemon.is_empty()), (Some(2), true));
    }
    eventually("nothing remains", || daemon.is_empty() && project.remains().is_empty());
}
