//! A process in the container, and the crun that waits for it.

use std::io::{self, Write};
use std::os::unix::fs::fchown;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use cfx_formats::agent::{Outcome, Stream};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::capture::Capture;
use crate::container::BUNDLE;
use crate::context::Context;
use crate::memory::Cgroup;

const CRUN: &str = "/usr/bin/crun";
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const CRUN_PATIENCE: Duration = Duration::from_secs(120);

pub struct Supervised {
    crun: Child,
    pid_file: PathBuf,
    stdout: Capture,
    stderr: Capture,
}

impl Supervised {
    /// Runs `crun VERB ARGUMENTS`, and returns once the process exists or crun has given up.
    pub fn start(
        verb: &str,
        arguments: &[&str],
        pid_file: PathBuf,
        uid: u32,
        input: Vec<u8>,
        cgroup: &Cgroup,
    ) -> io::Result<Self> {
        let [(stdin, mut feeder), (stdout, stdout_end), (stderr, stderr_end)] =
            [io::pipe()?, io::pipe()?, io::pipe()?];
        // Images link their logs to /dev/stdout, which only the pipe's owner can open.
        for pipe in [&stdin, &stdout, &stderr] {
            fchown(pipe, Some(uid), None)?;
        }
        let (mut command, entrance) = (Command::new(CRUN), cgroup.entrance()?);
        // SAFETY: one `write` is safe between fork and exec.
        unsafe { command.pre_exec(move || (&entrance).write(b"0").map(drop)) };
        // crun's records go with the bundle, so one that was killed leaves no container's name taken.
        let crun = command
            .args([
                "--cgroup-manager=disabled",
                &format!("--root={BUNDLE}/crun"),
                verb,
                "--pid-file",
            ])
            .arg(&pid_file)
            .args(arguments)
            .stdin(stdin)
            .stdout(stdout_end)
            .stderr(stderr_end)
            .spawn()
            .cannot("run crun")?;
        // It holds our copies of the pipes' other ends.
        drop(command);
        thread::Builder::new().spawn(move || feeder.write_all(&input))?;
        let (stdout, stderr) = (Capture::start(stdout)?, Capture::start(stderr)?);
        let mut process = Self { crun, pid_file, stdout, stderr };
        wait_until(CRUN_PATIENCE, || {
            Ok(process.pid().is_some() || process.crun.try_wait()?.is_some())
        })?;
        if process.pid().is_none() {
            process.crun.kill()?;
            let (complaint, _) = process.stderr.since(0)?;
            let complaint = String::from_utf8_lossy(&complaint);
            return Err(io::Error::other(format!("crun: {}", complaint.trim())));
        }
        Ok(process)
    }

    /// As the guest numbers it.
    pub fn pid(&self) -> Option<Pid> {
        Pid::from_raw(fs::read_to_string(&self.pid_file).ok()?.trim().parse().ok()?)
    }

    pub fn signal(&mut self, signal: Signal) {
        if let (Ok(None), Some(pid)) = (self.crun.try_wait(), self.pid()) {
            // It can only fail if the process has just ended.
            let _ = kill_process(pid, signal);
        }
    }

    pub fn wait(&mut self, patience: Duration) -> io::Result<Option<Outcome>> {
        wait_until(patience, || Ok(self.crun.try_wait()?.is_some()))?;
        let Some(status) = self.crun.try_wait()? else { return Ok(None) };
        let status = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0));
        Ok(Some(Outcome { status, stdout_sha256: self.stdout.sha256()? }))
    }

    /// Kills it, and leaves the name of its pid file to a successor. Its output stays readable.
    pub fn end(&mut self) {
        self.signal(Signal::KILL);
        let was_killed = self.crun.wait().is_ok_and(|status| status.signal().is_some());
        if let Some(orphan) = self.pid().filter(|_| was_killed) {
            // It has become the agent's child, and its container cannot end until it is reaped.
            let is_gone = || Ok(!matches!(waitpid(Some(orphan), WaitOptions::NOHANG), Ok(None)));
            let _ = wait_until(CRUN_PATIENCE, is_gone);
        }
        let _ = fs::remove_file(mem::take(&mut self.pid_file));
    }

    pub fn continue_output(&self, earlier: &Self) -> io::Result<()> {
        self.stdout.prepend(&earlier.stdout)?;
        self.stderr.prepend(&earlier.stderr)
    }

    pub fn output(&self, stream: Stream) -> &Capture {
        match stream {
            Stream::Stdout => &self.stdout,
            Stream::Stderr => &self.stderr,
        }
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        self.end();
    }
}

/// Returns when `done` holds or the time has passed.
pub fn wait_until(
    patience: Duration,
    mut done: impl FnMut() -> io::Result<bool>,
) -> io::Result<()> {
    let start = Instant::now();
    while !done()? && start.elapsed() < patience {
        thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}
