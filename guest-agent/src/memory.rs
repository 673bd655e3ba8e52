//! The container's share of the guest's memory, so that the agent outlives a workload that takes all.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

/// For the agent's copies of the workload's output, the next release's files, and the kernel's buffers.
const RESERVE: u64 = 32 << 20;
/// Half of the kernel's process numbers.
const MOST_TASKS: &str = "16384";

pub struct Cgroup {
    pub folder: PathBuf,
    pub limit: u64,
}

impl Cgroup {
    pub fn create() -> io::Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let available = number_after("MemAvailable:", &fs::read_to_string("/proc/meminfo")?) << 10;
        let folder = format!("/sys/fs/cgroup/workload-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        fs::create_dir(&folder)?;
        let group = Self { folder: folder.into(), limit: available - RESERVE.min(available / 2) };
        fs::write(group.folder.join("memory.max"), group.limit.to_string())?;
        // A server that has lost one of its processes may be in any state.
        fs::write(group.folder.join("memory.oom.group"), "1")?;
        fs::write(group.folder.join("pids.max"), MOST_TASKS)?;
        Ok(group)
    }

    /// A process that writes `0` to this joins the group.
    pub fn entrance(&self) -> io::Result<File> {
        File::options().write(true).open(self.folder.join("cgroup.procs"))
    }

    pub fn has_run_out(&self) -> io::Result<bool> {
        Ok(number_after("oom_kill", &fs::read_to_string(self.folder.join("memory.events"))?) > 0)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // A group that stays behind costs a little memory, and its name is never used again.
        let _ = fs::remove_dir(&self.folder);
    }
}

fn number_after(key: &str, text: &str) -> u64 {
    let mut words = text.split_whitespace().skip_while(|word| *word != key);
    words.nth(1).and_then(|number| number.parse().ok()).unwrap_or(0)
}
