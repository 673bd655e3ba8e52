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
use crate::files::{self, Bind};
use crate::memory::Cgroup;
use crate::process::{Supervised, wait_until};
use crate::{inside, network, reports, spec};

const NAME: &str = "workload";
pub const BUNDLE: &str = "/run/bundle";
const LAYER: &str = "/run/bundle/layer";

pub struct Container {
    processes: BTreeMap<Slot, Supervised>,
    // Declared after the processes, so that it outlasts them. Absent after a failure to renew it.
    sandbox: Option<Sandbox>,
    image: PathBuf,
    binds: Vec<Bind>,
}

/// Its parts end in this order.
struct Sandbox {
    holder: Supervised,
    _bundle: Bundle,
    cgroup: Cgroup,
}

impl Sandbox {
    fn create(image: &Path, binds: &[Bind]) -> io::Result<Self> {
        let cgroup = Cgroup::create()?;
        // Files then meet ENOSPC while processes still have room.
        let bundle = Bundle::over(image, cgroup.limit / 4 * 3)?;
        let shown = [
            (Path::new("/init"), inside::PATH),
            (Path::new(reports::SOCKET), reports::PATH),
            // Language runtimes size their heaps by it.
            (&cgroup.folder, "/sys/fs/cgroup"),
        ];
        let mut all = Vec::from(shown.map(|(source, to)| Bind {
            source: source.into(),
            destination: to.into(),
            writable: false,
        }));
        for (name, text) in [
            ("hosts", format!("127.0.0.1 localhost {}\n::1 localhost\n", spec::HOSTNAME)),
            ("hostname", format!("{}\n", spec::HOSTNAME)),
            ("resolv.conf", format!("nameserver {}\n", network::RESOLVER)),
        ] {
            fs::write(in_bundle(name), text)?;
            let destination = Path::new("/etc").join(name);
            all.push(Bind { source: in_bundle(name), destination, writable: true });
        }
        all.extend(
            binds.iter().filter(|it| variables::name_at(&it.destination).is_none()).cloned(),
        );
        // A mount hides those that were made inside it before.
        all.sort_by_key(|bind| bind.destination.components().count());
        fs::write(in_bundle("config.json"), spec::container("root", all.iter()).to_string())?;
        let (arguments, pid_file) =
            (["--no-new-keyring", "--bundle", BUNDLE, NAME], in_bundle("holder.pid"));
        let holder = Supervised::start("run", &arguments, pid_file, 0, Vec::new(), &cgroup)?;
        Ok(Self { holder, _bundle: bundle, cgroup })
    }
}

impl Container {
    pub fn create(image: &Path, binds: Vec<Bind>) -> io::Result<Self> {
        let sandbox = Some(Sandbox::create(image, &binds)?);
        Ok(Self { processes: BTreeMap::new(), sandbox, image: image.into(), binds })
    }

    /// Ends every process, and drops the files that they wrote. Their output stays readable.
    pub fn renew(&mut self) -> io::Result<()> {
        self.processes.values_mut().for_each(Supervised::end);
        self.sandbox = None;
        self.sandbox = Some(Sandbox::create(&self.image, &self.binds)?);
        Ok(())
    }

    /// Whether no process can be expected to start in it until it is renewed.
    pub fn is_spent(&mut self) -> io::Result<bool> {
        let Some(sandbox) = &mut self.sandbox else { return Ok(true) };
        Ok(sandbox.holder.wait(Duration::ZERO)?.is_some() || self.shortage()?.is_some())
    }

    /// Says what the workload has run out of, if anything.
    pub fn shortage(&self) -> io::Result<Option<&'static str>> {
        let Some(sandbox) = &self.sandbox else { return Ok(None) };
        Ok(if sandbox.cgroup.has_run_out()? {
            Some("it ran out of memory (guest.memory_mib)")
        } else if files::is_full(Path::new(LAYER))? {
            Some("its files fill its memory (guest.memory_mib), so it has no space left")
        } else {
            None
        })
    }

    fn sandbox(&mut self) -> io::Result<&mut Sandbox> {
        self.sandbox.as_mut().ok_or_else(|| io::Error::other("the container has ended"))
    }

    /// The output of a main process continues that of the one before it.
    pub fn spawn(&mut self, slot: Slot, process: &Process, input: Vec<u8>) -> io::Result<()> {
        self.processes.get_mut(&slot).into_iter().for_each(Supervised::end);
        let description = format!("{BUNDLE}/{slot:?}.json");
        fs::write(&description, spec::process(&self.with_variables(process)?).to_string())?;
        let (arguments, pid_file) = (["--process", &description, NAME], format!("{slot:?}.pid"));
        let (uid, cgroup) = (process.user.uid, &self.sandbox()?.cgroup);
        let started =
            Supervised::start("exec", &arguments, in_bundle(&pid_file), uid, input, cgroup)?;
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
        if let Some(Sandbox { holder, .. }) = &mut self.sandbox {
            holder.signal(Signal::KILL);
            holder.wait(grace)?;
        }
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
        let holder = self.sandbox.as_ref().and_then(|sandbox| sandbox.holder.pid());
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
    fn over(image: &Path, room: u64) -> io::Result<Self> {
        let bundle = Self;
        mount_new("tmpfs", LAYER, &CString::new(format!("mode=755,size={room}"))?)?;
        fs::create_dir(Path::new(LAYER).join("changes"))?;
        fs::create_dir(Path::new(LAYER).join("work"))?;
        let image = image.display();
        let layers = format!("lowerdir={image},upperdir={LAYER}/changes,workdir={LAYER}/work");
        mount_new("overlay", in_bundle("root"), &CString::new(layers)?)?;
        Ok(bundle)
    }
}

impl Drop for Bundle {
    fn drop(&mut self) {
        // Whatever stays behind makes the next container fail, with a message.
        let _ = unmount(in_bundle("root"), UnmountFlags::DETACH);
        let _ = unmount(LAYER, UnmountFlags::DETACH);
        let _ = fs::remove_dir_all(BUNDLE);
    }
}

fn in_bundle(name: &str) -> PathBuf {
    Path::new(BUNDLE).join(name)
}
