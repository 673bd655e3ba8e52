//! `cfxctl keep`: the parent of one command, and of every orphan that the command leaves.
//!
//! A daemon leaves its process group and its session, but it cannot leave the descendants of a
//! subreaper. So the keeper's descendants are exactly the command's processes. The keeper tells
//! `cfxctl` how each of its children ends, exits when none is left, and kills them all when `cfxctl`
//! closes the line between the two, as it does by dying.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, exit};
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{self, Pid, Signal};
use rustix::stdio;

use super::usage::{self, Usage};

/// A process may fork while it is being killed, and one of another user's cannot be killed at all.
const KILL_ROUNDS: u32 = 500;
const KILL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, Args)]
pub struct Keep {
    line: RawFd,
    /// Names and values in turn. They are not for the keeper itself: one may be a library path.
    #[arg(long = "set", num_args = 2, allow_hyphen_values = true)]
    environment: Vec<OsString>,
    /// The program's path, then its `argv`.
    #[arg(last = true)]
    command: Vec<OsString>,
}

/// What the keeper sends. The first notice has the command's ID and 0, or 0 and the error that kept
/// it from starting. Each later one has a child's ID, its wait status and what it used.
/// Wall-clock time counts from the command's start.
#[derive(Clone, Copy)]
pub struct Notice {
    pub pid: i32,
    pub code: i32,
    pub usage: Usage,
}

impl Notice {
    fn send(self, mut line: &UnixStream) {
        let Usage { wall, processor, peak_bytes } = self.usage;
        let [wall, processor] = [wall, processor].map(|time| time.as_nanos() as u64);
        let words = [self.pid as u64, self.code as u64, wall, processor, peak_bytes];
        // If nobody listens, the other thread is already killing what is left.
        let _ = line.write_all(words.map(u64::to_ne_bytes).as_flattened());
    }

    pub fn receive(mut line: &UnixStream) -> io::Result<Self> {
        let mut words = [[0; 8]; 5];
        line.read_exact(words.as_flattened_mut())?;
        let [pid, code, wall, processor, peak_bytes] = words.map(u64::from_ne_bytes);
        let [wall, processor] = [wall, processor].map(Duration::from_nanos);
        Ok(Self {
            pid: pid as i32,
            code: code as i32,
            usage: Usage { wall, processor, peak_bytes },
        })
    }
}

/// The keeper that runs `command`, with `name` for its `argv[0]`. It has to inherit `line`.
pub fn around(command: &Command, name: &OsStr, line: RawFd) -> Command {
    let mut keeper = Command::new("/proc/self/exe");
    keeper.arg0("cfxctl").arg("keep").arg(line.to_string());
    for (variable, value) in command.get_envs() {
        keeper.arg("--set").arg(variable).arg(value.unwrap_or_default());
    }
    keeper.arg("--").arg(command.get_program()).arg(name).args(command.get_args());
    if let Some(folder) = command.get_current_dir() {
        keeper.current_dir(folder);
    }
    keeper
}

pub fn keep(order: &Keep) -> io::Result<()> {
    fs::metadata(format!("/proc/self/fd/{}", order.line))?;
    // SAFETY: the descriptor is open, and was inherited for this purpose alone.
    let line = unsafe { UnixStream::from_raw_fd(order.line) };
    fcntl_setfd(&line, FdFlags::CLOEXEC)?;
    process::set_child_subreaper(Some(process::getpid()))?;
    let started = Instant::now();
    let (pid, code) = match start(order) {
        Ok(pid) => (pid.as_raw_pid(), 0),
        Err(error) => (0, error.raw_os_error().unwrap_or(0)),
    };
    Notice { pid, code, usage: Usage::default() }.send(&line);
    // The command's output ends when its own processes have closed it.
    let null = File::options().write(true).open("/dev/null")?;
    stdio::dup2_stdout(&null)?;
    stdio::dup2_stderr(&null)?;
    let listening = line.try_clone()?;
    thread::Builder::new().spawn(move || kill_all_at_end_of(&listening))?;
    loop {
        match usage::reap() {
            Ok((pid, code, usage)) => {
                Notice { pid, code, usage: Usage { wall: started.elapsed(), ..usage } }.send(&line);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(_) => return Ok(()),
        }
    }
}

fn start(order: &Keep) -> io::Result<Pid> {
    let [program, name, arguments @ ..] = &order.command[..] else {
        return Err(Errno::INVAL.into());
    };
    let mut command = Command::new(program);
    command.arg0(name).args(arguments);
    command.envs(order.environment.as_chunks().0.iter().map(|[name, value]| (name, value)));
    let prepare = || {
        // Without a controlling terminal a password prompt fails at once instead of hanging.
        process::setsid()?;
        Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: `prepare` makes only system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(prepare) };
    Ok(Pid::from_child(&command.spawn()?))
}

fn kill_all_at_end_of(mut line: &UnixStream) {
    let _ = io::copy(&mut line, &mut io::sink());
    for _ in 0..KILL_ROUNDS {
        for member in descendants(process::getpid()) {
            member.signal(Signal::KILL);
        }
        thread::sleep(KILL_INTERVAL);
    }
    exit(1)
}

pub struct Member {
    pub pid: Pid,
    pub parent: Pid,
    pub name: String,
}

impl Member {
    fn read(entry: io::Result<fs::DirEntry>) -> Option<Self> {
        let entry = entry.ok()?;
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
        let parent = Pid::from_raw(fields.split_whitespace().nth(1)?.parse().ok()?)?;
        Some(Self { pid, parent, name: name.into() })
    }

    pub fn signal(&self, signal: Signal) {
        // It fails only if the process has just ended, or is not ours to end.
        let _ = process::kill_process(self.pid, signal);
    }
}

pub fn descendants(ancestor: Pid) -> Vec<Member> {
    let all = fs::read_dir("/proc").into_iter().flatten().filter_map(Member::read);
    let (mut found, mut others): (Vec<_>, Vec<_>) = all.partition(|it| it.parent == ancestor);
    let mut next = 0;
    while let Some(parent) = found.get(next).map(|member| member.pid) {
        found.extend(others.extract_if(.., |other| other.parent == parent));
        next += 1;
    }
    found
}
