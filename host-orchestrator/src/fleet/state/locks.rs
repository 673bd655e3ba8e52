//! Keeps two `cfxctl` apart. A lock is an open file, so it ends with its process however that ends.

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};

use cfx_formats::profile::sha256_hex;

use super::{State, key};
use crate::fleet::Error;
use crate::system::interrupt::{self, POLL_INTERVAL};
use crate::terminal::progress::Step;

/// Longer than a `status` holds a guest.
const SILENT_WAIT: Duration = Duration::from_secs(5);
/// Longer than a guest takes to be relaunched and become ready, with the usual timeouts.
const LONGEST_WAIT: Duration = Duration::from_secs(900);

impl State {
    /// For a rollout, which no other change to the workload's guests may overlap.
    pub fn lock_workload(&self, workload: &Path) -> Result<File, Error> {
        let _gate = self.wait_at_gate(workload)?;
        self.lock(key(workload), File::try_lock)?.ok_or_else(|| busy(workload))
    }

    /// For adding or removing one guest.
    pub fn share_workload(&self, workload: &Path) -> Result<File, Error> {
        let _gate = self.wait_at_gate(workload)?;
        self.lock(key(workload), File::try_lock_shared)?.ok_or_else(|| busy(workload))
    }

    /// Prunes, unless another `cfxctl` is working on the workload, which then does it. What cannot be
    /// removed now goes at the next try.
    pub fn tidy(&self, workload: &Path) {
        let _ = self.wait_at_gate(workload).and_then(|_gate| {
            self.lock(key(workload), File::try_lock)?.map_or(Ok(()), |_lock| self.prune(workload))
        });
    }

    /// Tidying holds this, so that others wait for it and are not refused.
    fn wait_at_gate(&self, workload: &Path) -> Result<File, Error> {
        self.wait_for(&[key(workload), b"\0gate"].concat(), &workload.display().to_string())
    }

    /// For a job that only one `cfxctl` may do. No guest's name or workload's path has a zero byte.
    pub fn lock_job(&self, job: &str) -> Result<File, Error> {
        self.lock(format!("\0{job}").as_bytes(), File::try_lock)?
            .ok_or_else(|| Error::Busy(job.into()))
    }

    /// Held while talking to the guest, whose agent serves one client at a time.
    pub fn try_guest(&self, name: &str) -> Result<Option<File>, Error> {
        self.lock(name.as_bytes(), File::try_lock)
    }

    pub fn wait_for_guest(&self, name: &str) -> Result<File, Error> {
        self.wait_for(name.as_bytes(), name)
    }

    fn wait_for(&self, subject: &[u8], name: &str) -> Result<File, Error> {
        let (start, mut step) = (Instant::now(), None);
        loop {
            if let Some(lock) = self.lock(subject, File::try_lock)? {
                return Ok(lock);
            }
            if start.elapsed() >= LONGEST_WAIT {
                return Err(Error::Busy(name.into()));
            }
            if step.is_none() && start.elapsed() >= SILENT_WAIT {
                step = Some(Step::start(format_args!(
                    "Waiting for another cfxctl to finish with {name}"
                )));
            }
            interrupt::sleep(POLL_INTERVAL)?;
        }
    }

    /// Lock files are never removed, or two processes could each hold one of the same name.
    fn lock(
        &self,
        subject: &[u8],
        take: fn(&File) -> Result<(), TryLockError>,
    ) -> Result<Option<File>, Error> {
        let path = self.folder.join("locks").join(sha256_hex(subject));
        let file = fs::create_dir_all(path.with_file_name("")).and_then(|()| File::create(&path));
        let file = file.map_err(Error::at(&path))?;
        match take(&file) {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(Error::at(&path)(cause)),
        }
    }
}

fn busy(workload: &Path) -> Error {
    Error::Busy(workload.display().to_string())
}
