//! A small server whose releases are made without an analysis, which these tests are not about.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use cfx_formats::document::Document;
use cfx_formats::enrollment::{FleetStatus, GuestStatus};
use cfx_formats::profile::sha256_hex;
use cfx_formats::release::Release;
use cfx_formats::report::Verdict;
use cfxctl::workload::file::WorkloadFile;
use serde_json::{Value, json};

use crate::image_builder::{Layer, Layout, open, succeed};
use crate::project::{PROGRAMS, Project};

pub const SECRET: &str = "a production key that nobody else may see";

/// Each connection is a shell.
pub const SERVER: &str = "exec tcpserver -RHl0 0 7000 sh";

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
        self.0.workload(&format!("{more}{SETTINGS}"));
    }

    /// Makes a release whose file `/version` holds `version`, and which runs the script `main`.
    pub fn release(&self, version: &str, main: &str) {
        let folder = self.0.folder.join("workload.release");
        let _ = fs::remove_dir_all(&folder);
        let layout = Layout::new(&folder.join("image"));
        let own = Layer::default()
            .file("main", main)
            .file("version", version)
            .file("unread", "an unread file");
        let run = json!({ "Entrypoint": ["sh", "/main"] });
        let mut image: Value = layout.image(&[PROGRAMS.clone(), own], "amd64", run);
        image["annotations"] = json!({ "org.opencontainers.image.ref.name": cfxctl::oci::TAG });
        layout.list(&[image]);
        let workload = WorkloadFile::load(&self.0.folder).unwrap();
        let release = Release {
            settings_sha256: workload.settings_sha256(),
            workload: workload.path,
            image_id: open(&self.0.folder, "workload.release/image").unwrap().id,
            original_image_id: format!("sha256:{}", sha256_hex(version.as_bytes())),
            exercises_sha256: String::new(),
            cfx_sha256: String::new(),
            verdict: Verdict::Protected,
            simulated: true,
        };
        fs::write(folder.join(Release::FILE_NAME), release.to_json().unwrap()).unwrap();
        fs::write(folder.join("report.json"), "{}").unwrap();
    }

    pub fn run(&self, arguments: &[&str]) -> String {
        String::from_utf8(succeed(&mut self.0.on_workload(arguments))).unwrap()
    }

    /// What the guest's shell prints for `command`.
    pub fn ask(&self, name: &str, command: &str) -> String {
        let port = status(&self.0, &["--recorded", name])[0].ports[0].host;
        let (mut socket, mut answer) =
            (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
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
