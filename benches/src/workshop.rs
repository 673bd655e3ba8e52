//! The scratch folder of a run, and the commands that are run in it.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{Read, Seek};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use cfx_formats::document::Document;
use cfx_formats::report::{Verdict, Verification};
use cfxctl::system::interrupt;
use cfxctl::system::janitor::{ProcessGroup, Scratch};

/// For any one command, so that a build that hangs costs its own row only.
const TIME_LIMIT: Duration = Duration::from_secs(240);
pub const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct Workshop {
    scratch: Scratch,
    cfxctl: PathBuf,
    /// The user and group of its commands, if those are not ours.
    user: Option<u32>,
}

impl Workshop {
    pub fn new() -> Result<Self> {
        let scratch = Scratch::temporary()?;
        // When root starts nginx, its worker is another user.
        fs::set_permissions(scratch.path(), Permissions::from_mode(0o711))?;
        Ok(Self { scratch, cfxctl: env::current_exe()?.with_file_name("cfxctl"), user: None })
    }

    /// One whose commands do not run as root.
    pub fn unprivileged() -> Result<Self> {
        const NOBODY: u32 = 65534;
        let workshop = Self::new()?;
        if !rustix::process::geteuid().is_root() {
            return Ok(workshop);
        }
        // Ours may be in root's home.
        let cfxctl = workshop.path("cfxctl");
        fs::copy(&workshop.cfxctl, &cfxctl)?;
        chown(workshop.scratch.path(), Some(NOBODY), Some(NOBODY))?;
        Ok(Self { cfxctl, user: Some(NOBODY), ..workshop })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        fs::write(self.path(name), contents).with_context(|| format!("cannot write {name}"))
    }

    pub fn adopt(&self, mut command: Command) -> Command {
        command.current_dir(self.scratch.path()).stdin(Stdio::null());
        command.env_remove("LD_LIBRARY_PATH").env("CFX_CACHE_DIR", self.path("cache"));
        // The speed of `sort` and `sed` depends on the locale.
        command.env("LC_ALL", "C.UTF-8");
        if let Some(user) = self.user {
            command.uid(user).gid(user).env("HOME", self.scratch.path());
        }
        command
    }

    /// `arguments` are split at spaces.
    pub fn command(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = self.adopt(Command::new(program));
        command.args(arguments.split_whitespace());
        command
    }

    pub fn cfxctl(&self, arguments: &str) -> Command {
        self.command(&self.cfxctl, arguments)
    }

    pub fn shell(&self, script: &str) -> Result<()> {
        run(self.command("sh", "-c").arg(script)).map(drop)
    }

    /// What a `cfxctl verify` of a program that handles secrets makes of `harden`'s own verdict.
    pub fn verify(&self, hardened: Verdict, folder: &str, arguments: &str) -> Result<Verdict> {
        let verified: Verification =
            document(&mut self.cfxctl(&format!("verify --json {folder} {arguments}")))?;
        ensure!(verified.before.leaks(), "the control fails: the original does not leak");
        match [hardened, verified.verdict] {
            [Verdict::Protected, Verdict::Protected] => Ok(Verdict::Protected),
            [Verdict::Protected | Verdict::Leaks, Verdict::Protected | Verdict::Leaks] => {
                Ok(Verdict::Leaks)
            }
            [first, second] => Err(anyhow!("harden found {first:?}, and verify {second:?}")),
        }
    }

    /// Keeps the kernel from writing new builds to disk while something is timed.
    pub fn settle(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(File::open(self.scratch.path())?)?)
    }
}

fn output(command: &mut Command) -> Result<Output> {
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let name = command.get_program().display().to_string();
    let mut group = ProcessGroup::spawn(command).with_context(|| format!("cannot run {name}"))?;
    let started = Instant::now();
    let status = loop {
        if let Some(status) = group.try_wait()? {
            break status;
        }
        ensure!(started.elapsed() < TIME_LIMIT, "{name} did not end within {TIME_LIMIT:?}");
        interrupt::sleep(POLL_INTERVAL)?;
    };
    let read = |mut file: File| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map(|_| bytes)
    };
    Ok(Output { status, stdout: read(stdout)?, stderr: read(stderr)? })
}

fn failure(command: &Command, output: &Output) -> anyhow::Error {
    let said = String::from_utf8_lossy(&output.stderr);
    let last_words = said.rfind("cfxctl: ").map_or(&*said, |start| &said[start..]);
    anyhow!(
        "{} ended with {}: {}",
        command.get_program().display(),
        output.status,
        last_words.trim()
    )
}

/// The output of a command that has to succeed.
pub fn run(command: &mut Command) -> Result<Output> {
    let output = output(command)?;
    if output.status.success() { Ok(output) } else { Err(failure(command, &output)) }
}

/// What a `cfxctl --json` printed, also if a check failed.
pub fn document<D: Document>(command: &mut Command) -> Result<D> {
    let output = output(command)?;
    D::from_json(&output.stdout).map_err(|_| failure(command, &output))
}

/// `work` for each of `items`, which are started in order on all processors.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let queue = std::sync::Mutex::new(items.iter().enumerate());
    let (sender, receiver) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((index, item)) = queue.lock().ok().and_then(|mut it| it.next()) {
                    let _ = sender.send((index, work(item)));
                }
            });
        }
    });
    let mut done = Vec::from_iter(receiver.try_iter());
    done.sort_by_key(|(index, _)| *index);
    done.into_iter().map(|(_, result)| result).collect()
}

/// Pairs of `measure(false)` for the original and `measure(true)`, each going first in turn: at
/// least `least`, and more while `budget` lasts.
pub fn interleave<T>(
    least: usize,
    budget: Duration,
    mut measure: impl FnMut(bool) -> Result<T>,
) -> Result<Vec<[T; 2]>> {
    const MOST_PAIRS: usize = 15;
    let (started, mut pairs) = (Instant::now(), Vec::new());
    while pairs.len() < least || (pairs.len() < MOST_PAIRS && started.elapsed() < budget) {
        let is_swapped = pairs.len() % 2 == 1;
        let (first, second) = (measure(is_swapped)?, measure(!is_swapped)?);
        pairs.push(if is_swapped { [second, first] } else { [first, second] });
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_program_goes_first_in_turn_and_keeps_its_place_in_the_pair() {
        let mut runs = 0..;
        let pairs = interleave(2, Duration::ZERO, |is_hardened| Ok((is_hardened, runs.next())));
        let expected = [[(false, Some(0)), (true, Some(1))], [(false, Some(3)), (true, Some(2))]];
        assert_eq!(pairs.unwrap(), expected);
    }
}
