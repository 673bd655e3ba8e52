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

impl State {
    /// For a rollout, which no other change to the workload's guests may overlap.
    pub fn lock_workload(&self, workload: &Path) -> Result<File, Error> {
        self.lock(key(workload), File::try_lock)?.ok_or_else(|| busy(workload))
    }

    /// For adding or removing one guest.
    pub fn share_workload(&self, workload: &Path) -> Result<File, Error> {
        self.lock(key(workload), File::try_lock_shared)?.ok_or_else(|| busy(workload))
    }

    /// Held while talking to the guest, whose agent serves one client at a time.
    pub fn try_guest(&self, name: &str) -> Result<Option<File>, Error> {
        self.lock(name.as_bytes(), File::try_lock)
    }

    pub fn wait_for_guest(&self, name: &str) -> Result<File, Error> {
        let (start, mut step) = (Instant::now(), None);
        loop {
            if let Some(lock) = self.try_guest(name)? {
                return Ok(lock);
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
