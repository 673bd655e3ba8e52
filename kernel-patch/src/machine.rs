//! One emulated guest, reachable only through files and a Unix socket in a folder of its own.

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::gdb::Gdb;
use crate::initramfs::Initramfs;
use crate::kernel::Kernel;
use crate::package_path;
use crate::ram::Ram;

/// How long a guest may keep us waiting. It only bounds a hang, so it is generous.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// What the kernel prints when something is wrong with it.
const ALARMS: [&str; 6] = ["] WARNING:", "BUG:", "Oops", "Kernel panic", "PANIC:", "Call Trace:"];

/// The exit status of `bochs.sh`.
const NO_BOCHS: i32 = 3;

pub struct Options {
    /// QEMU's model, with its features.
    pub cpu: &'static str,
    pub cpus: usize,
    /// Whether processors run at once, or take turns. At once, QEMU can run a stale `int3` after
    /// the kernel has patched its own code, and any kernel then oopses.
    pub parallel: bool,
    /// Leak tests compare all of RAM many times, so the default is little.
    pub megabytes: usize,
    /// `NAME=value` settings, which the kernel passes to the programs as their environment.
    pub environment: Vec<String>,
    pub qemu_arguments: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            cpu: "max",
            cpus: 1,
            parallel: false,
            megabytes: 64,
            environment: Vec::new(),
            qemu_arguments: Vec::new(),
        }
    }
}

pub struct Machine {
    qemu: Child,
    folder: TempDir,
}

impl Machine {
    /// QEMU is killed when the machine is dropped, or when the calling thread dies.
    pub fn boot(kernel: Kernel, initramfs: &Initramfs, options: &Options) -> Result<Self> {
        let folder = TempDir::new()?;
        initramfs.pack(&folder.path().join("initramfs"))?;
        let command_line = format!(
            "console=ttyS0 loglevel=5 nokaslr panic=-1 no_timer_check {} -- {}",
            options.environment.join(" "),
            initramfs.programs.join(" ")
        );
        let size = options.megabytes;
        let in_turn = options.cpus > 1 && !options.parallel;
        let accel = if in_turn { "tcg,thread=single" } else { "tcg" };
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args(["-nodefaults", "-display", "none", "-no-reboot"])
            .args(["-accel", accel, "-cpu", options.cpu])
            .args(["-machine", "q35,memory-backend=ram", "-smp", &options.cpus.to_string()])
            .arg("-object")
            .arg(format!("memory-backend-file,id=ram,size={size}M,mem-path=ram,share=on"))
            .args(["-serial", "file:console"])
            .args(["-gdb", "unix:gdb,server=on,wait=off", "-initrd", "initramfs"])
            .args(["-append", &command_line, "-kernel"])
            .arg(std::path::absolute(kernel.image()?)?)
            .args(&options.qemu_arguments)
            .current_dir(&folder)
            .stdin(Stdio::null())
            .stderr(File::create(folder.path().join("stderr"))?);
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe {
            qemu.pre_exec(|| match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            });
        }
        Ok(Self { qemu: qemu.spawn().context("cannot start qemu-system-x86_64")?, folder })
    }

    /// Boots, and returns the console once the guest has powered off.
    pub fn run(kernel: Kernel, initramfs: &Initramfs, options: &Options) -> Result<String> {
        Self::boot(kernel, initramfs, options)?.finish()
    }

    /// As [`Self::run`], on a processor with AVX-512 and `xsaves`. Nothing, after saying so, without Bochs 3.
    pub fn run_under_bochs(kernel: Kernel, initramfs: &Initramfs) -> Result<Option<String>> {
        let folder = TempDir::new()?;
        let archive = folder.path().join("initramfs");
        initramfs.pack(&archive)?;
        let mut bochs = Command::new(package_path("bochs.sh"));
        bochs.arg(kernel.image()?).arg(archive).arg(format!("-- {}", initramfs.programs.join(" ")));
        let output = bochs.stderr(Stdio::inherit()).output()?;
        if output.status.code() == Some(NO_BOCHS) {
            return Ok(None);
        }
        let console = String::from_utf8_lossy(&output.stdout).into_owned();
        let alarmed = ALARMS.iter().any(|alarm| console.contains(alarm));
        ensure!(output.status.success() && !alarmed, "the guest failed:\n{console}");
        Ok(Some(console))
    }

    /// The text of a file that QEMU writes in its folder, empty until it does.
    pub fn output(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).replace('\r', "")
    }

    /// The console so far. Fails if the kernel has complained.
    pub fn console(&self) -> Result<String> {
        let console = self.output("console");
        let alarmed = ALARMS.iter().any(|alarm| console.contains(alarm));
        ensure!(!alarmed, "the kernel complained:\n{}", self.transcript());
        Ok(console)
    }

    /// What QEMU and the guest have printed, without the kernel's remarks on injected NMIs.
    pub fn transcript(&self) -> String {
        let text = self.output("console") + &self.output("stderr");
        let telling = |line: &&str| !line.contains("Uhhuh. NMI") && !line.contains("Dazed and");
        text.lines().filter(telling).collect::<Vec<_>>().join("\n")
    }

    /// Waits for a whole console line that holds `label`, and returns what follows the label.
    pub fn wait_for(&mut self, label: &str) -> Result<String> {
        self.poll(label, |machine| {
            let console = machine.console()?;
            Ok(console
                .split_once(label)
                .and_then(|(_, rest)| Some(rest.split_once('\n')?.0.into())))
        })
    }

    fn is_running(&mut self) -> Result<bool> {
        Ok(self.qemu.try_wait()?.is_none())
    }

    /// Waits for the guest to power off, and returns its console.
    pub fn finish(&mut self) -> Result<String> {
        let console = self.poll("the end", |machine| {
            let ended = !machine.is_running()?;
            Ok(ended.then_some(machine.console()?))
        })?;
        ensure!(console.contains("reboot: Power down"), "no power-off:\n{}", self.transcript());
        Ok(console)
    }

    /// Connecting stops the guest.
    pub fn gdb(&self) -> Result<Gdb> {
        let stream = UnixStream::connect(self.path("gdb"))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Gdb::new(stream)
    }

    pub fn ram(&self) -> Result<Ram> {
        Ram::map(&self.path("ram"))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn poll<T>(&mut self, what: &str, look: impl Fn(&mut Self) -> Result<Option<T>>) -> Result<T> {
        let start = Instant::now();
        loop {
            // Asked first, so that the last look sees all that QEMU wrote.
            let hopeless = !self.is_running()? || start.elapsed() > PATIENCE;
            match look(self)? {
                Some(found) => return Ok(found),
                None if hopeless => bail!("the guest did not reach {what}:\n{}", self.transcript()),
                None => thread::sleep(Duration::from_millis(20)),
            }
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // Killing fails only if QEMU has already ended.
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}
