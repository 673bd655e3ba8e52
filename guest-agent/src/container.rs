//! The guest's one container, on a writable overlay of the image.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use cfx_formats::agent::{Process, Slot};
use rustix::process::{Pid, Signal, kill_process};

use crate::boot::mount_new;
use crate::files::{Bind, IMAGE};
use crate::process::{Supervised, wait_until};
use crate::{inside, spec};

const NAME: &str = "workload";
const BUNDLE: &str = "/run/bundle";

pub struct Container {
    processes: BTreeMap<Slot, Supervised>,
    holder: Supervised,
}

impl Container {
    pub fn create(loaded: &[Bind]) -> io::Result<Self> {
        mount_root()?;
        let hosts = in_bundle("hosts");
        fs::write(&hosts, format!("127.0.0.1 localhost {}\n", spec::HOSTNAME))?;
        let own = [
            Bind { source: "/init".into(), destination: inside::PATH.into(), writable: false },
            Bind { source: hosts, destination: "/etc/hosts".into(), writable: true },
        ];
        let config = spec::container("root", own.iter().chain(loaded));
        fs::write(in_bundle("config.json"), config.to_string())?;
        let arguments = ["--no-new-keyring", "--bundle", BUNDLE, NAME];
        let holder = Supervised::start("run", &arguments, in_bundle("holder.pid"), 0, Vec::new())?;
        Ok(Self { processes: BTreeMap::new(), holder })
    }

    pub fn spawn(&mut self, slot: Slot, process: &Process, input: Vec<u8>) -> io::Result<()> {
        self.processes.remove(&slot);
        let description = format!("{BUNDLE}/{slot:?}.json");
        fs::write(&description, spec::process(process).to_string())?;
        let (arguments, pid_file) = (["--process", &description, NAME], format!("{slot:?}.pid"));
        let started =
            Supervised::start("exec", &arguments, in_bundle(&pid_file), process.user.uid, input)?;
        self.processes.insert(slot, started);
        Ok(())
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
        for (pid, _) in self.members()? {
            // It can only fail if the process has just ended.
            let _ = kill_process(pid, Signal::TERM);
        }
        wait_until(grace, || Ok(self.members()?.is_empty()))?;
        let killed = self.members()?.into_iter().map(|(_, name)| name).collect();
        self.holder.signal(Signal::KILL);
        self.holder.wait(grace)?;
        Ok(killed)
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

fn mount_root() -> io::Result<()> {
    fs::create_dir_all(in_bundle("changes"))?;
    fs::create_dir(in_bundle("work"))?;
    let layers = format!("lowerdir={IMAGE},upperdir={BUNDLE}/changes,workdir={BUNDLE}/work");
    mount_new("overlay", in_bundle("root"), &CString::new(layers)?)
}

fn in_bundle(name: &str) -> PathBuf {
    Path::new(BUNDLE).join(name)
}
