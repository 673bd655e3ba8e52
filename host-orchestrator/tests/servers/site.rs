//! A preset's files, set up to run on this machine, and the server that runs from them.

use std::fs::{self, File, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use cfx_formats::document::Document;
use cfx_formats::listeners::Listeners;
use cfx_formats::report::{Verdict, Verification};
use cfxctl::system::janitor::ProcessGroup;
use rustix::process::{Pid, Signal, kill_process};

use crate::core_dump::allow_debugging;
use crate::harness::{Sandbox, text};
use crate::waiting::eventually;

pub struct Site {
    pub sandbox: Sandbox,
    /// Where the preset has 8443.
    pub port: u16,
}

impl Site {
    pub fn of(preset: &str) -> Self {
        // Configuration files would need quotes around the usual name.
        let sandbox = Sandbox::with_prefix("cfx-server-");
        fs::set_permissions(sandbox.path(""), Permissions::from_mode(0o755)).unwrap();
        sandbox.run(0, &format!("cfxctl init --preset {preset} --image docker://never-fetched"));
        Self { sandbox, port: free_port() }
    }

    /// Points the container's paths in `file` at this folder, and its listener at loopback.
    pub fn localize(&self, file: &str) {
        let folder = self.sandbox.path("").display().to_string();
        let configuration = text(&self.sandbox.read(file))
            .replace("8443", &self.port.to_string())
            .replace("0.0.0.0", "127.0.0.1")
            .replace("/tmp/", &folder)
            .replace("/run/secrets/", &format!("{folder}staging/"))
            .replace("/srv/www", &folder);
        self.sandbox.write(file, configuration);
    }

    #[track_caller]
    pub fn edit(&self, file: &str, old: &str, new: &str) {
        let configuration = text(&self.sandbox.read(file));
        assert!(configuration.contains(old), "no {old:?} in {file}");
        self.sandbox.write(file, configuration.replacen(old, new, 1));
    }

    /// Hardens a TLS server from one TLS 1.3 request.
    #[track_caller]
    pub fn harden_for_https(&self, options: &str, curl_options: &str, command: &str) {
        let port = self.port;
        let curl = format!(
            "curl -q --silent --show-error --fail --noproxy '*' --cacert staging/tls.crt \
             --tlsv1.3 --http1.1 {curl_options} https://127.0.0.1:{port}/"
        );
        let exercise = shlex::try_quote(&curl).unwrap();
        self.sandbox.harden(&format!(
            "--secret-file staging/tls.key {options} --ready tcp:{port} --exercise {exercise} \
             -- {command}"
        ));
    }

    /// `harden` and `verify` both have to find it protected.
    #[track_caller]
    pub fn assert_verified(&self) {
        let output = self.sandbox.command("cfxctl verify --json out").output().unwrap();
        eprint!("{}", text(&output.stderr));
        assert_clean(&Verification::from_json(&output.stdout).unwrap());
        assert!(output.status.success());
        assert_clean(&self.sandbox.report().verification);
    }

    /// Starts a TLS server.
    pub fn serve(&self, command: &str) -> Server<'_> {
        self.start(command, |listeners| listeners.on_port(self.port).next().is_some())
    }

    pub fn start(&self, command: &str, is_ready: impl Fn(&Listeners) -> bool) -> Server<'_> {
        let log = File::create(self.sandbox.path(LOG)).unwrap();
        let mut command = self.sandbox.command(command);
        allow_debugging(command.stdout(log.try_clone().unwrap()).stderr(log));
        let mut server = Server { group: ProcessGroup::spawn(&mut command).unwrap(), site: self };
        eventually("the server is ready", || {
            assert_eq!(server.group.try_wait().unwrap(), None);
            is_ready(&Listeners::now().unwrap())
        });
        server
    }
}

const LOG: &str = "server.log";

pub struct Server<'a> {
    group: ProcessGroup,
    site: &'a Site,
}

impl Server<'_> {
    pub fn pid(&self) -> u32 {
        self.group.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid().cast_signed()).unwrap(), signal).unwrap();
    }

    pub fn log(&self) -> String {
        text(&self.site.sandbox.read(LOG))
    }

    /// Returns its exit status. It must have lived until now, and the runtime must have had no complaint.
    pub fn stop(&mut self, signal: Signal) -> Option<i32> {
        assert_eq!(self.group.try_wait().unwrap(), None);
        self.signal(signal);
        eventually("the server stops", || self.group.try_wait().unwrap().is_some());
        assert!(!self.log().contains("cfx:"));
        self.group.try_wait().unwrap()?.code()
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The server's log:\n{}", self.log());
        }
    }
}

/// Below the ports that the kernel gives to clients, so that no other test's connection takes it
/// between two runs of the server.
pub fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..32_000));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// The first word after `name` in `/proc/PID/status`, as a number.
pub fn process_figure(pid: u32, name: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let rest = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

pub fn random_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The original is the control: it has to fail the check that the hardened program passes.
#[track_caller]
pub fn assert_clean(verification: &Verification) {
    let Verification { verdict, before, after, output, .. } = verification;
    assert_eq!(*verdict, Verdict::Protected, "{after:x?}\n{output:?}");
    assert!(output.not_comparable.is_empty(), "{output:#?}");
    assert!(before.repeating_stores > 50, "{before:#?}");
    assert!(!after.as_ref().unwrap().leaks(), "{after:#?}");
}
