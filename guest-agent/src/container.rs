//! The guest's one container, on a writable overlay of the image.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use cfx_formats::agent::{Process, Slot};
use cfx_formats::workload::variables;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, Signal, kill_process};

use crate::boot::mount_new;
use crate::context::Context;
use crate::files::{Bind, Loaded};
use crate::process::{Supervised, wait_until};
use crate::{inside, spec};

const NAME: &str = "workload";
const BUNDLE: &str = "/run/bundle";

pub struct Container {
    processes: BTreeMap<Slot, Supervised>,
    holder: Supervised,
    binds: Vec<Bind>,
    // Declared last, so that it outlasts the processes.
    _bundle: Bundle,
}

impl Container {
    pub fn create(image: &Path, loaded: &[Loaded]) -> io::Result<Self> {
        let bundle = Bundle::over(image)?;
        let hosts = in_bundle("hosts");
        fs::write(&hosts, format!("127.0.0.1 localhost {}\n", spec::HOSTNAME))?;
        let own = [
            Bind { source: "/init".into(), destination: inside::PATH.into(), writable: false },
            Bind { source: hosts, destination: "/etc/hosts".into(), writable: true },
        ];
        let binds = Vec::from_iter(loaded.iter().map(|it| it.0.clone()));
        let mounted = binds.iter().filter(|it| variables::name_at(&it.destination).is_none());
        let config = spec::container("root", own.iter().chain(mounted));
        fs::write(in_bundle("config.json"), config.to_string())?;
        let arguments = ["--no-new-keyring", "--bundle", BUNDLE, NAME];
        let holder = Supervised::start("run", &arguments, in_bundle("holder.pid"), 0, Vec::new())?;
        Ok(Self { processes: BTreeMap::new(), holder, binds, _bundle: bundle })
    }

    /// The output of a main process continues that of the one before it.
    pub fn spawn(&mut self, slot: Slot, process: &Process, input: Vec<u8>) -> io::Result<()> {
        self.processes.get_mut(&slot).into_iter().for_each(Supervised::end);
        let description = format!("{BUNDLE}/{slot:?}.json");
        fs::write(&description, spec::process(&self.with_variables(process)?).to_string())?;
        let (arguments, pid_file) = (["--process", &description, NAME], format!("{slot:?}.pid"));
        let started =
            Supervised::start("exec", &arguments, in_bundle(&pid_file), process.user.uid, input)?;
        if let Some(earlier) = self.processes.get(&slot).filter(|_| slot == Slot::Main) {
            started.continue_output(earlier)?;
        }
        self.processes.insert(slot, started);
        Ok(())
    }

    fn with_variables(&self, process: &Process) -> io::Result<Process> {
        let mut process = process.clone();
        for Bind { source, destination, .. } in &self.binds {
            let Some(name) = variables::name_at(destination) else { continue };
            let contents = fs::read(source)?;
            let value = variables::value_in(&contents).map_err(io::Error::other)?;
            process.environment.insert(name.into(), value.into());
        }
        Ok(process)
    }

    pub fn process(&mut self, slot: Slot) -> io::Result<&mut Supervised> {
        self.processes.get_mut(&slot).ok_or_else(|| io::Error::other("no such process was started"))
    }

    /// Returns the names of the processes that had to be killed. Their output stays readable.
    pub fn stop(&mut self, signal: Signal, grace: Duration) -> io::Result<Vec<String>> {
        if let Some(main) = self.processes.get_mut(&Slot::Main) {
            main.signal(signal);
            main.wait(grace)?;
        }
        self.signal_all(Signal::TERM)?;
        wait_until(grace, || Ok(self.members()?.is_empty()))?;
        let killed = self.members()?.into_iter().map(|(_, name)| name).collect();
        self.holder.signal(Signal::KILL);
        self.holder.wait(grace)?;
        Ok(killed)
    }

    /// Leaves the container empty, and able to start a process again.
    pub fn kill_all(&mut self) -> io::Result<()> {
        self.signal_all(Signal::KILL)
    }

    /// Opens a file of the container's, wherever the workload has made its links lead.
    pub fn open(&self, path: &str) -> io::Result<OwnedFd> {
        let root = File::open(in_bundle("root"))?;
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)
            .cannot(format!("open /{path}"))
    }

    fn signal_all(&self, signal: Signal) -> io::Result<()> {
        for (pid, _) in self.members()? {
            // It can only fail if the process has just ended.
            let _ = kill_process(pid, signal);
        }
        Ok(())
    }

    /// The container's live processes besides the holder, with their names.
    fn members(&self) -> io::Result<Vec<(Pid, String)>> {
        // A process that has ended has no mount namespace.
        let namespace = |pid: Pid| fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
        let holder = self.holder.pid();
        let Some(ours) = holder.and_then(namespace) else { return Ok(Vec::new()) };
        let member = |entry: io::Result<fs::DirEntry>| {
            let pid = Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?)?;
            let name = fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
            (Some(pid) != holder && namespace(pid)? == ours).then(|| (pid, name.trim().into()))
        };
        Ok(fs::read_dir("/proc")?.filter_map(member).collect())
    }
}

/// The folder that crun works in, with the overlay mounted.
struct Bundle;

impl Bundle {
    fn over(image: &Path) -> io::Result<Self> {
        let bundle = Self;
        fs::create_dir_all(in_bundle("changes"))?;
        fs::create_dir(in_bundle("work"))?;
        let image = image.display();
        let layers = format!("lowerdir={image},upperdir={BUNDLE}/changes,workdir={BUNDLE}/work");
        mount_new("overlay", in_bundle("root"), &CString::new(layers)?)?;
        Ok(bundle)
    }
}

impl Drop for Bundle {
    fn drop(&mut self) {
        // Whatever stays behind makes the next container fail, with a message.
        let _ = unmount(in_bundle("root"), UnmountFlags::DETACH);
        let _ = fs::remove_dir_all(BUNDLE);
    }
}

fn in_bundle(name: &str) -> PathBuf {
    Path::new(BUNDLE).join(name)
}
