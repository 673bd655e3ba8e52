//! Folders and processes that go when `cfxctl` does, however it goes.
//!
//! `Drop` does not run after SIGKILL or an abort. So each has a janitor: a shell outside our process
//! group that waits on a pipe, and cleans up if the pipe closes without a word.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, setsid, waitpid};

pub struct Janitor(Child);

impl Janitor {
    /// Until it is dropped, the janitor stands by to remove `folder`.
    pub fn for_folder(folder: &Path) -> io::Result<Self> {
        // A process that is being killed at the same moment may still create a file.
        let script = r#"rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }"#;
        Self::hire(script, &[path::absolute(folder)?.as_os_str()])
    }

    /// Until it is dropped, the janitor stands by to run the shell script `cleanup`.
    pub fn hire(cleanup: &str, arguments: &[&OsStr]) -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!("read -r _ && exit\n{cleanup}"), "cfx-janitor"]).args(arguments);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        shell.current_dir("/").process_group(0).spawn().map(Self)
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        if let Some(mut pipe) = self.0.stdin.take() {
            let _ = pipe.write_all(b"\n");
        }
        let _ = self.0.wait();
    }
}

/// A janitor that also does its work when this value is dropped, unless it is called off. Ctrl-C does
/// not cut that work short.
pub struct Cleanup(Option<Janitor>);

impl Cleanup {
    pub fn by(janitor: Janitor) -> Self {
        Self(Some(janitor))
    }

    pub fn call_off(mut self) {
        self.0 = None;
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        if let Some(janitor) = &mut self.0 {
            janitor.0.stdin = None;
        }
    }
}

/// A folder for our user alone, which is removed unless it is kept.
pub struct Scratch {
    folder: PathBuf,
    kept: bool,
    _janitor: Janitor,
}

impl Scratch {
    pub fn temporary() -> io::Result<Self> {
        let folder = tempfile::Builder::new().prefix("cfx-").tempdir();
        let explain = |cause| io::Error::other(format!("cannot make a temporary folder: {cause}"));
        Self::adopt(&folder.map_err(explain)?.keep())
    }

    pub fn adopt(folder: &Path) -> io::Result<Self> {
        let folder = path::absolute(folder)?;
        let scratch = Self { _janitor: Janitor::for_folder(&folder)?, folder, kept: false };
        fs::set_permissions(&scratch.folder, Permissions::from_mode(0o700))?;
        Ok(scratch)
    }

    pub fn path(&self) -> &Path {
        &self.folder
    }

    pub fn keep(mut self) {
        self.kept = true;
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if !self.kept {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}

/// A child with all its descendants, which are killed unless they are kept. The terminal's signals do
/// not reach them.
pub struct ProcessGroup {
    leader: Child,
    janitor: Option<Janitor>,
    kept: bool,
}

impl ProcessGroup {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        // SAFETY: `setsid` is one system call, and so is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
        let mut group = Self { leader: command.spawn()?, janitor: None, kept: false };
        let id = group.id().to_string();
        group.janitor = Some(Janitor::hire(r#"kill -s KILL -- "-$1""#, &[id.as_ref()])?);
        Ok(group)
    }

    pub fn id(&self) -> u32 {
        self.leader.id()
    }

    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.leader.try_wait()
    }

    pub fn keep(mut self) {
        self.kept = true;
        // A `cfxctl` that runs for good would otherwise collect zombies.
        let leader = Pid::from_child(&self.leader);
        let reap = move || retry_on_intr(|| waitpid(Some(leader), WaitOptions::empty()));
        let _ = thread::Builder::new().spawn(reap);
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if !self.kept {
            let _ = kill_process_group(Pid::from_child(&self.leader), Signal::KILL);
            let _ = self.leader.wait();
        }
    }
}
