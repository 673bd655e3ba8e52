//! A libvirtd of the test's own. It is unprivileged, so its socket and all its state are in one folder.

use std::fs::{self, File};
use std::os::unix::fs::chown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use cfxctl::system::janitor::ProcessGroup;
use rustix::process::{Pid, getegid, geteuid};
use tempfile::TempDir;

use crate::image_builder::succeed;
use crate::waiting::eventually;

const NOBODY: u32 = 65534;

/// With the separators of XML, of QEMU's options and of the shell.
const POOL: &str = "po,ol=&<é> $x";

pub struct Libvirtd {
    _daemons: [ProcessGroup; 2],
    top: TempDir,
    pub uri: String,
}

impl Libvirtd {
    pub fn without_pool() -> Self {
        // The paths of libvirt's sockets are long, and must fit in 108 bytes.
        let top = tempfile::Builder::new().prefix("cfx").tempdir_in("/tmp").unwrap();
        let (user, group) = daemons_owner();
        chown(&top, Some(user), Some(group)).unwrap();
        let daemons = [("virtlogd", "virtlogd-sock"), ("libvirtd", "libvirt-sock")]
            .map(|(program, socket)| serve(program, top.path(), socket));
        let uri =
            format!("qemu+unix:///session?socket={}/libvirt/libvirt-sock", top.path().display());
        Self { _daemons: daemons, top, uri }
    }

    pub fn start() -> Self {
        let daemon = Self::without_pool();
        daemon.add_pool();
        daemon
    }

    pub fn add_pool(&self) {
        let (folder, file) = (self.pool(), self.top.path().join("pool.xml"));
        let path = quick_xml::escape::escape(folder.to_str().unwrap());
        let xml =
            format!("<pool type='dir'><name>cfx</name><target><path>{path}</path></target></pool>");
        fs::write(&file, xml).unwrap();
        self.virsh(&["pool-create", "--build", "--file", file.to_str().unwrap()]);
    }

    fn pool(&self) -> PathBuf {
        self.top.path().join(POOL)
    }

    pub fn virsh(&self, arguments: &[&str]) -> String {
        String::from_utf8(succeed(self.client().args(arguments))).unwrap().trim().into()
    }

    fn client(&self) -> Command {
        let mut virsh = Command::new("virsh");
        virsh.args(["--quiet", "--connect", &self.uri]).env("LIBVIRT_AUTOSTART", "0");
        virsh
    }

    pub fn domains(&self) -> Vec<String> {
        self.virsh(&["list", "--all", "--name"]).lines().map(String::from).collect()
    }

    /// That of its only domain.
    pub fn passt(&self) -> Pid {
        let files = fs::read_dir(self.top.path().join("libvirt/qemu/run/passt")).unwrap().flatten();
        let file = files.map(|it| it.path()).find(|it| it.extension() == Some("pid".as_ref()));
        Pid::from_raw(fs::read_to_string(file.unwrap()).unwrap().trim().parse().unwrap()).unwrap()
    }

    pub fn volumes(&self) -> Vec<PathBuf> {
        fs::read_dir(self.pool()).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.volumes().is_empty() && self.domains().is_empty()
    }
}

/// User and group. As root, libvirtd would be the system's daemon.
pub fn daemons_owner() -> (u32, u32) {
    if geteuid().is_root() { (NOBODY, NOBODY) } else { (geteuid().as_raw(), getegid().as_raw()) }
}

fn serve(program: &str, top: &Path, socket: &str) -> ProcessGroup {
    let mut daemon = Command::new(Path::new("/usr/sbin").join(program));
    daemon.env_clear().env("PATH", "/usr/bin:/bin").current_dir(top);
    for variable in ["HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"] {
        daemon.env(variable, top);
    }
    let (user, group) = daemons_owner();
    daemon.uid(user).gid(group);
    let log = top.join(program).with_extension("log");
    let mut daemon = ProcessGroup::spawn(daemon.stderr(File::create(&log).unwrap())).unwrap();
    eventually("the daemon listens", || {
        assert_eq!(daemon.try_wait().unwrap(), None, "{}", fs::read_to_string(&log).unwrap());
        UnixStream::connect(top.join("libvirt").join(socket)).is_ok()
    });
    daemon
}

impl Drop for Libvirtd {
    /// Guests outlive their daemon, and a failed test must leave none.
    fn drop(&mut self) {
        let Ok(listed) = self.client().args(["list", "--name"]).output() else { return };
        for domain in String::from_utf8_lossy(&listed.stdout).split_whitespace() {
            let _ = self.client().args(["destroy", domain]).output();
        }
    }
}
