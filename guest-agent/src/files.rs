//! What the host has loaded into the guest. All of it lives in memory.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use cfx_formats::agent::{ANALYSIS_FOLDER, MountedFile};
use rustix::fs::{CWD, Mode, mkfifoat};

use crate::context::Context;

pub const IMAGE: &str = "/run/image";
const ANALYSIS: &str = "/run/analysis";

/// Something of the guest's that the container sees.
#[derive(Clone)]
pub struct Bind {
    pub source: PathBuf,
    pub destination: PathBuf,
    pub writable: bool,
}

/// A file or folder from the host, which is deleted with this value.
pub struct Loaded(pub Bind);

impl Drop for Loaded {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0.source).or_else(|_| fs::remove_dir_all(&self.0.source));
    }
}

pub fn load_root(archive: impl Read) -> io::Result<()> {
    unpack(archive, Path::new(IMAGE)).cannot("unpack the image")
}

pub fn load_file(file: &MountedFile, mut contents: impl Read) -> io::Result<Loaded> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let source = format!("/run/file-{}", COUNT.fetch_add(1, Ordering::Relaxed)).into();
    let loaded = Loaded(Bind { source, destination: file.path.clone(), writable: false });
    let mut copy = File::create_new(&loaded.0.source)?;
    io::copy(&mut contents, &mut copy)?;
    fchown(&copy, Some(file.owner.uid), Some(file.owner.gid))?;
    copy.set_permissions(Permissions::from_mode(file.mode))?;
    Ok(loaded)
}

pub fn load_analysis(archive: impl Read) -> io::Result<Loaded> {
    unpack(archive, Path::new(ANALYSIS)).cannot("unpack the analyzer")?;
    fs::set_permissions(ANALYSIS, Permissions::from_mode(0o777))?;
    Ok(Loaded(Bind {
        source: ANALYSIS.into(),
        destination: ANALYSIS_FOLDER.into(),
        writable: true,
    }))
}

pub fn pack_analysis(out: &mut dyn Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(out);
    archive.follow_symlinks(false);
    archive.sparse(true);
    archive.append_dir_all(".", ANALYSIS)?;
    archive.finish()
}

fn unpack(archive: impl Read, folder: &Path) -> io::Result<()> {
    fs::create_dir(folder)?;
    let mut archive = tar::Archive::new(archive);
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);
    archive.set_unpack_xattrs(true);
    for entry in archive.entries()? {
        let mut entry = entry?;
        // The tar crate checks where an entry lands, but makes a regular file of a FIFO.
        if entry.unpack_in(folder)? && entry.header().entry_type().is_fifo() {
            let (path, header) = (folder.join(entry.path()?), entry.header());
            fs::remove_file(&path)?;
            mkfifoat(CWD, &path, Mode::empty())?;
            let id = |id: u64| u32::try_from(id).ok();
            std::os::unix::fs::chown(&path, id(header.uid()?), id(header.gid()?))?;
            fs::set_permissions(&path, Permissions::from_mode(header.mode()?))?;
        }
    }
    Ok(())
}
