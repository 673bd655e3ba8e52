//! A small server whose releases are made without an analysis, which these tests are not about.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use cfx_formats::document::Document;
use cfx_formats::enrollment::{FleetStatus, GuestStatus, Health};
use cfx_formats::profile::sha256_hex;
use cfx_formats::release::Release;
use cfx_formats::report::Verdict;
use cfxctl::workload::file::WorkloadFile;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::image_builder::{Layer, Layout, open, succeed};
use crate::project::{PROGRAMS, Project};
use crate::waiting::eventually;

pub const SECRET: &str = "a production key that nobody else may see";

/// Each connection is a shell.
pub const SERVER: &str = "exec tcpserver -RHl0 0 7000 sh";

static TOOLS: LazyLock<Layer> = LazyLock::new(|| {
    Layer::of_programs(
        &["dd", "getent", "nc", "sync", "tail"].map(|name| format!("/usr/bin/{name}")),
    )
});

const SETTINGS: &str = "
command = ['sh', '/main']
ports = [7000]
rollout.hold = 1
guest.memory_mib = 64
[[secrets.files]]
path = '/run/key'
staging = 'staging.key'
production = 'production.key'
";

pub struct Service(pub Project);

impl Service {
    pub fn new() -> Self {
        let service = Self(Project::plain());
        service.0.write("staging.key", "a throwaway").write("production.key", SECRET);
        service.configure("");
        service
    }

    pub fn configure(&self, more: &str) {
        self.configure_with(more, |settings| settings);
    }

    /// `change` edits the usual settings.
    pub fn configure_with(&self, more: &str, change: impl FnOnce(String) -> String) {
        self.0.workload(&format!("{more}{}", change(SETTINGS.into())));
    }

    /// Makes a release whose file `/version` holds `version`, and which runs the script `main`.
    pub fn release(&self, version: &str, main: &str) {
        self.release_with(version, main, json!({}));
    }

    /// `run` is the rest of the image's configuration.
    pub fn release_with(&self, version: &str, main: &str, mut run: Value) {
        let folder = self.0.folder.join("workload.release");
        let _ = fs::remove_dir_all(&folder);
        let layout = Layout::new(&folder.join("image"));
        let own = Layer::default()
            .file("main", main)
            .file("version", version)
            .file("unread", "an unread file")
            .file("data/seed", "from the image");
        run["Entrypoint"] = json!(["sh", "/main"]);
        let mut image: Value = layout.image(&[PROGRAMS.clone(), TOOLS.clone(), own], "amd64", run);
        image["annotations"] = json!({ "org.opencontainers.image.ref.name": cfxctl::oci::TAG });
        layout.list(&[image]);
        record_release(&self.0.folder, version);
    }

    pub fn run(&self, arguments: &[&str]) -> String {
        String::from_utf8(succeed(&mut self.0.on_workload(arguments))).unwrap()
    }

    /// For a command that takes no workload.
    pub fn command(&self, arguments: &[&str]) -> String {
        String::from_utf8(succeed(&mut self.0.cfxctl(arguments))).unwrap()
    }

    pub fn status(&self, name: &str) -> GuestStatus {
        status(&self.0, &[name]).remove(0)
    }

    pub fn qemu(&self, name: &str) -> Pid {
        qemu_of(&self.0, name)
    }

    pub fn crash(&self, name: &str) {
        kill_process(self.qemu(name), Signal::KILL).unwrap();
        eventually("the guest is down", || self.status(name).health == Health::Down);
    }

    /// What the guest's shell prints for `command`.
    pub fn ask(&self, name: &str, command: &str) -> String {
        let port = status(&self.0, &["--recorded", name])[0].ports[0];
        let (mut socket, mut answer) =
            (TcpStream::connect((port.address, port.host)).unwrap(), String::new());
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        writeln!(socket, "{command}; exit").unwrap();
        let _ = socket.read_to_string(&mut answer);
        answer
    }
}

pub fn status(project: &Project, options: &[&str]) -> Vec<GuestStatus> {
    let json = project.cfxctl(&["status", "--json"]).args(options).output().unwrap().stdout;
    FleetStatus::from_json(&json).unwrap().guests
}

/// Returns as soon as the command has said `words`.
pub fn start_until(command: &mut Command, words: &str) -> Child {
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut lines, mut said) =
        (BufReader::with_capacity(1, child.stderr.as_mut().unwrap()), String::new());
    while !said.contains(words) {
        assert_ne!(lines.read_line(&mut said).unwrap(), 0, "no {words:?} in {said}");
    }
    child
}

pub fn contains(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

pub fn qemu_of(project: &Project, name: &str) -> Pid {
    let handle = fs::read(project.folder.join(format!("state/guests/{name}/handle.json"))).unwrap();
    let handle: Value = serde_json::from_slice(&handle).unwrap();
    let qemu = if let Some(domain) = handle["place"]["libvirt"]["name"].as_str() {
        let option = format!("guest={domain},");
        let is_it =
            |it: &PathBuf| fs::read(it.join("cmdline")).is_ok_and(|it| contains(&it, &option));
        fs::read_dir("/proc").unwrap().flatten().map(|it| it.path()).find(is_it)
    } else {
        let is_it =
            |qemu: &PathBuf| fs::read_link(qemu.join("cwd")).is_ok_and(|it| it.ends_with(name));
        project.processes().into_iter().find(is_it)
    };
    let qemu = qemu.unwrap();
    Pid::from_raw(qemu.file_name().unwrap().to_str().unwrap().parse().unwrap()).unwrap()
}

/// Unless the calling test is in new `namespaces` already, runs it again there and returns false.
pub fn is_unshared(namespaces: &[&str]) -> bool {
    const UNSHARED: &str = "CFX_TEST_UNSHARED";
    if std::env::var_os(UNSHARED).is_some() {
        return true;
    }
    let mut again = Command::new("unshare");
    again.args(namespaces).arg(std::env::current_exe().unwrap());
    again.args(["--ignored", "--nocapture", "--exact", std::thread::current().name().unwrap()]);
    assert!(again.env(UNSHARED, "1").status().unwrap().success());
    false
}

/// Calls the image in the folder's `workload.release` verified.
fn record_release(project: &Path, version: &str) {
    let folder = project.join("workload.release");
    let workload = WorkloadFile::load(project).unwrap();
    let release = Release {
        settings_sha256: workload.settings_sha256(),
        workload: workload.path,
        image_id: open(project, "workload.release/image").unwrap().id,
        original_image_id: format!("sha256:{}", sha256_hex(version.as_bytes())),
        exercises_sha256: String::new(),
        cfx_sha256: String::new(),
        verdict: Verdict::Protected,
        simulated: true,
    };
    fs::write(folder.join(Release::FILE_NAME), release.to_json().unwrap()).unwrap();
    for name in ["report.json", "profile.json"] {
        fs::write(folder.join(name), "{}").unwrap();
    }
}
