//! A user's folder with an image and a workload, and `cfxctl` run in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use serde_json::Value;
use tempfile::TempDir;

use crate::deadline::{Deadline, processes_in};
use crate::image_builder::{Layer, Layout};

pub static PROGRAMS: LazyLock<Layer> = LazyLock::new(|| {
    let names = ["sh", "cat", "id", "sha256sum", "sleep", "stat", "tcpclient", "tcpserver"];
    Layer::of_programs(&names.map(|name| format!("/usr/bin/{name}")))
});

pub struct Project {
    _deadline: Deadline,
    top: TempDir,
    pub folder: PathBuf,
}

impl Project {
    /// The image has a few of Debian's programs, and `layer` over them.
    pub fn new(layer: Layer, run: Value) -> Self {
        let top = tempfile::tempdir().unwrap();
        // Too long for a socket's address, and with QEMU's separator.
        let folder = top.path().join(format!("a, é={}", "long".repeat(30)));
        fs::create_dir_all(folder.join("tmp")).unwrap();
        Layout::of(&folder.join("image"), &[PROGRAMS.clone(), layer], run);
        Self { _deadline: Deadline::over(top.path()), top, folder }
    }

    pub fn plain() -> Self {
        Self::new(Layer::default(), Value::Null)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::write(self.folder.join(name), contents).unwrap();
        self
    }

    pub fn workload(&self, settings: &str) -> &Self {
        self.write("workload.toml", format!("version = 1\nimage = 'image'\n{settings}"))
    }

    /// Runs outside the workload's folder, and keeps its temporary files and its state inside.
    pub fn cfxctl(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cfxctl"));
        command.args(arguments).current_dir(self.top.path());
        command
            .env("CFX_SIMULATE", "1")
            .env("TMPDIR", self.folder.join("tmp"))
            .env("CFX_STATE_DIR", self.folder.join("state"));
        command
    }

    pub fn on_workload(&self, arguments: &[&str]) -> Command {
        let mut command = self.cfxctl(arguments);
        command.arg("--workload").arg(self.folder.join("workload.toml"));
        command
    }

    /// Hardening is refused with one message, which holds every one of `causes`, and leaves nothing.
    pub fn assert_refused(&self, causes: &[&str]) {
        assert_fails(&mut self.on_workload(&["harden"]), 2, causes);
        assert_eq!(self.remains(), [] as [PathBuf; 0]);
    }

    /// Output, drafts, temporary files and processes.
    pub fn remains(&self) -> Vec<PathBuf> {
        let is_output = |path: &PathBuf| {
            let name = path.file_name().unwrap().to_string_lossy();
            name.starts_with('.') || name.ends_with(".release")
        };
        let outputs = entries(&self.folder).filter(is_output);
        outputs.chain(entries(&self.folder.join("tmp"))).chain(self.processes()).collect()
    }

    /// The folders in /proc of what runs in this project, as QEMU does.
    pub fn processes(&self) -> Vec<PathBuf> {
        processes_in(&self.folder)
    }
}

impl Drop for Project {
    /// A failed test must not leave its production guests running.
    fn drop(&mut self) {
        for guest in entries(&self.folder.join("state/guests")) {
            let _ = self.cfxctl(&["stop"]).arg(guest.file_name().unwrap()).output();
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn assert_fails(command: &mut Command, status: i32, causes: &[&str]) -> Output {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{said}");
    let messages: Vec<_> = said.split("cfxctl: ").skip(1).collect();
    assert_eq!(messages.len(), 1, "{said}");
    for cause in causes {
        assert!(messages[0].contains(cause), "no {cause:?} in {said}");
    }
    output
}

/// A bzImage whose real-mode part writes `words` to the serial port and halts for good.
pub fn stuck_kernel(words: &str) -> Vec<u8> {
    let mut code = vec![0xba, 0xf8, 0x03]; // mov dx, 0x3f8
    code.extend(words.bytes().flat_map(|byte| [0xb0, byte, 0xee])); // mov al, byte; out dx, al
    code.extend([0xf4, 0xeb, 0xfd]); // hlt; jmp back
    let mut kernel = vec![0; 8192];
    for (offset, bytes) in [
        (0x200, &[0xeb, 0x7e][..]), // jmp 0x280
        (0x202, b"HdrS\x02\x02"),   // boot protocol 2.02
        (0x211, &[1]),              // loaded high
        (0x280, &code),
    ] {
        kernel[offset..][..bytes.len()].copy_from_slice(bytes);
    }
    kernel
}
