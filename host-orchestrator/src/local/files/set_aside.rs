//! Files that are moved out of a command's way, and put back at the end.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::terminal::progress;

/// Each path, and the hidden folder beside it that holds its file until this is dropped.
#[derive(Default)]
pub struct SetAside(BTreeMap<PathBuf, PathBuf>);

const HELD_NAME: &str = "file";

impl SetAside {
    /// Leaves nothing at `path`. The first file found there is the one that comes back.
    pub fn clear(&mut self, path: &Path) -> io::Result<()> {
        if self.0.contains_key(path) || fs::symlink_metadata(path).is_err() {
            return remove(path);
        }
        let holder =
            tempfile::Builder::new().prefix(".cfx-aside-").tempdir_in(path.with_file_name(""))?;
        fs::rename(path, holder.path().join(HELD_NAME))?;
        self.0.insert(path.into(), holder.keep());
        Ok(())
    }
}

impl Drop for SetAside {
    fn drop(&mut self) {
        for (path, holder) in &self.0 {
            let held = holder.join(HELD_NAME);
            let restored = remove(path).and_then(|()| fs::rename(&held, path));
            if let Err(cause) = restored.and_then(|()| fs::remove_dir(holder)) {
                let (path, held) = (path.display(), held.display());
                progress::line(format_args!("cannot move {held} back to {path}: {cause}"));
            }
        }
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
