//! Hosts behind `qemu+ssh://`, played by an sshd and a libvirtd of the test's own on loopback.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use cfx_formats::document::Document;
use cfx_formats::report::{Report, Verdict};
use cfxctl::hosts::Host;
use cfxctl::system::janitor::ProcessGroup;
use tempfile::TempDir;

use crate::exercises::exercise_a_server;
use crate::hosts::check_life;
use crate::image_builder::succeed;
use crate::libvirtd::{Libvirtd, daemons_owner};
use crate::project::{Project, assert_fails};
use crate::snp::backports;
use crate::waiting::eventually;

struct Sshd {
    _server: ProcessGroup,
    _folder: TempDir,
    uri: String,
}

impl Sshd {
    /// Its client reads none of the user's own settings, keys or known hosts.
    fn before(daemon: &Libvirtd) -> Self {
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        let top = folder.path().display();
        for key in ["host", "user"] {
            let options = ["-q", "-N", "", "-t", "ed25519", "-f", key];
            succeed(Command::new("ssh-keygen").args(options).current_dir(&folder));
        }
        let port =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
        let settings = format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {top}/host\nAuthorizedKeysFile {top}/user.pub\n\
             AuthenticationMethods publickey\nStrictModes no\nPidFile none\nLogLevel ERROR\n"
        );
        fs::write(folder.path().join("settings"), settings).unwrap();
        let client = format!(
            "#!/bin/sh\nexec ssh -F none -o IdentityAgent=none -o UserKnownHostsFile={top}/known \"$@\""
        );
        fs::write(folder.path().join("ssh"), client).unwrap();
        fs::set_permissions(folder.path().join("ssh"), fs::Permissions::from_mode(0o755)).unwrap();
        let mut sshd = unprivileged_sshd(folder.path());
        let mut server =
            ProcessGroup::spawn(sshd.args(["-De", "-f", &format!("{top}/settings")])).unwrap();
        eventually("sshd listens", || {
            assert_eq!(server.try_wait().unwrap(), None);
            TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()
        });
        let (_, socket) = daemon.uri.split_once('?').unwrap();
        let uri = format!(
            "qemu+ssh://cfx@127.0.0.1:{port}/session?{socket}&proxy=netcat&command={top}/ssh\
             &keyfile={top}/user&no_verify=1"
        );
        Self { _server: server, _folder: folder, uri }
    }
}

/// It runs from `folder`, and knows one account: the daemons' owner, named cfx and with a shell.
fn unprivileged_sshd(folder: &Path) -> Command {
    let (user, group) = daemons_owner();
    let libraries =
        ["libwrap.so.0", "libnss_wrapper.so"].map(|it| format!("lib/x86_64-linux-gnu/{it}"));
    let mut copy = Command::new("cp");
    succeed(copy.current_dir(backports().join("usr")).arg("sbin/sshd").args(libraries).arg(folder));
    let account = format!("cfx:x:{user}:{group}::{}:/bin/sh\n", folder.display());
    fs::write(folder.join("passwd"), account).unwrap();
    fs::write(folder.join("group"), format!("cfx:x:{group}:\n")).unwrap();
    for path in [folder, &folder.join("host")] {
        chown(path, Some(user), Some(group)).unwrap();
    }
    let mut sshd = Command::new(folder.join("sshd"));
    sshd.uid(user).gid(group).current_dir(folder).env("LD_LIBRARY_PATH", folder);
    sshd.env("LD_PRELOAD", folder.join("libnss_wrapper.so"));
    sshd.env("NSS_WRAPPER_PASSWD", folder.join("passwd"));
    sshd.env("NSS_WRAPPER_GROUP", folder.join("group"));
    sshd
}

#[test]
fn exercises_that_could_not_reach_their_ports_are_refused_before_connecting() {
    let project = Project::plain();
    project.workload("command = ['id']\nports = [7]\n[[exercise]]\nport = 7");
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    listener.set_nonblocking(true).unwrap();
    let uri = format!("qemu+tcp://{}/system", listener.local_addr().unwrap());
    let mut harden = project.on_workload(&["harden", "--connect", &uri]);
    assert_fails(&mut harden, 2, &["cannot reach them", "qemu+ssh://"]);
    assert!(listener.accept().is_err());
}

#[test]
#[ignore = "logs in dozens of times"]
fn soak_guests_are_launched_and_exercised_over_ssh() {
    let daemon = Libvirtd::start();
    let sshd = Sshd::before(&daemon);
    check_life(&Host::open(Some(&sshd.uri)).unwrap(), &Project::plain(), || daemon.volumes());
    exercise_a_server(Some(sshd.uri.clone()));
    assert!(daemon.is_empty());
}

#[test]
#[ignore = "boots five guests"]
fn soak_a_job_is_hardened_and_enrolled_through_libvirt() {
    let (daemon, project) = (Libvirtd::start(), Project::plain());
    project.write("staging", "a throwaway").write("production", "the key").workload(
        "command = ['sha256sum', '/key']\n\
         [[secrets.files]]\npath = '/key'\nstaging = 'staging'\nproduction = 'production'",
    );
    let there =
        |arguments| succeed(project.on_workload(arguments).args(["--connect", &daemon.uri]));
    let report = Report::from_json(&there(&["harden", "--json"])).unwrap();
    assert_eq!((report.verification.verdict, report.simulated), (Verdict::Protected, true));
    assert!(daemon.is_empty());

    there(&["enroll", "vm", "job"]);
    assert_eq!(daemon.domains().len(), 1);
    let here = |arguments| String::from_utf8(succeed(&mut project.cfxctl(arguments))).unwrap();
    assert!(here(&["status"]).starts_with("job: completed"));
    assert!(here(&["logs", "job"]).starts_with(&cfx_formats::profile::sha256_hex(b"the key")));
    assert!(here(&["logs", "job", "--console"]).contains("Linux version"));
    here(&["stop", "job"]);
    assert!(daemon.is_empty());
}
