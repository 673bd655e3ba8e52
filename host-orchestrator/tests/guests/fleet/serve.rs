//! `cfxctl serve`, with nobody's help.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};

use cfx_formats::enrollment::Health;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::service::{SECRET, SERVER, Service, start_until, status};
use crate::image_builder::succeed;
use crate::project::{Project, assert_fails};
use crate::waiting::eventually;

/// A command that runs until it is told to end.
pub struct Daemon {
    child: Child,
    log: NamedTempFile,
}

impl Daemon {
    pub fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let output = || File::options().append(true).open(log.path()).unwrap();
        Self { child: command.stdout(output()).stderr(output()).spawn().unwrap(), log }
    }

    pub fn serve(project: &Project, options: &[&str]) -> Self {
        let serve = Self::start(project.cfxctl(&["serve"]).args(options));
        serve.wait_for("began to serve");
        serve
    }

    pub fn said(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    #[track_caller]
    pub fn wait_for(&self, words: &str) {
        eventually(words, || self.said().contains(words));
    }

    pub fn address(&self, what: &str) -> String {
        let (said, start) = (self.said(), format!("Listening for {what} on "));
        said.lines().find_map(|line| line.strip_prefix(&start)).unwrap().into()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn end(mut self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        println!("{}", self.said());
    }
}

#[test]
fn serve_restarts_the_dead_rotates_secrets_and_finishes_what_was_left() {
    let service = Service::new();
    service.configure_with("", |it| it.replace("[[secrets", "[secrets]\nrefresh = 1\n[[secrets"));
    let main = format!("test \"$(cat /run/key)\" != bad || exit 4; {SERVER}");
    service.release("1", &main);
    service.run(&["enroll", "vm", "a"]);
    let serve = Daemon::serve(&service.0, &["--interval=1", "--metrics=127.0.0.1:0"]);
    assert_fails(&mut service.0.cfxctl(&["serve"]), 2, &["another cfxctl"]);

    kill_process(service.qemu("a"), Signal::KILL).unwrap();
    serve.wait_for("mended a");
    assert_eq!(service.ask("a", "cat /run/key"), SECRET);
    let url = format!("http://{}/metrics", serve.address("metrics"));
    let metrics =
        succeed(Command::new("curl").args(["--silent", "--fail", "--noproxy", "*", &url]));
    let metrics = String::from_utf8(metrics).unwrap();
    assert!(
        metrics
            .lines()
            .any(|it| it.starts_with("cfx_guest_healthy{guest=\"a\"") && it.ends_with(" 1")),
        "{metrics}"
    );

    let replace_key = |value: &str| {
        let [draft, key]: [PathBuf; 2] =
            ["draft", "production.key"].map(|it| service.0.folder.join(it));
        fs::write(&draft, value).and_then(|()| fs::rename(draft, key)).unwrap();
    };
    replace_key("bad");
    serve.wait_for("was rolled back");
    assert_eq!(service.ask("a", "cat /run/key"), SECRET);
    replace_key("second");
    let rollouts = || service.command(&["history"]).matches("finished the rollout").count();
    eventually("the new value is rolled out", || rollouts() == 1);
    assert_eq!(service.ask("a", "cat /run/key"), "second");
    assert_eq!(serve.said().matches("found new secrets").count(), 2);

    // The guest is a child of this `serve`.
    serve.end();
    assert_eq!(status(&service.0, &[])[0].health, Health::Healthy);
    service.release("2", &main);
    let mut rollout = start_until(&mut service.0.on_workload(&["rollout"]), "a: pushing");
    rollout.kill().and_then(|()| rollout.wait()).unwrap();
    let _serve = Daemon::serve(&service.0, &["--interval=1"]);
    eventually("the rollout is finished", || rollouts() == 2);
    assert_eq!(service.ask("a", "cat /version"), "2");
}
