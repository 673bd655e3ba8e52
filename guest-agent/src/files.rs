//! What the host has loaded into the guest. All of it lives in memory.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use cfx_formats::agent::{ANALYSIS_FOLDER, MountedFile, User};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, mkfifoat, openat2, statvfs};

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
    let loaded =
        Loaded(Bind { source: unused_path(), destination: file.path.clone(), writable: false });
    let mut copy = File::create_new(&loaded.0.source)?;
    io::copy(&mut contents, &mut copy)?;
    fchown(&copy, Some(file.owner.uid), Some(file.owner.gid))?;
    copy.set_permissions(Permissions::from_mode(file.mode))?;
    Ok(loaded)
}

/// A staging guest's stand-in for a volume.
pub fn load_volume(path: &Path, owner: &User) -> io::Result<Loaded> {
    let loaded = Loaded(Bind { source: unused_path(), destination: path.into(), writable: true });
    seed(Path::new(IMAGE), path, owner, &loaded.0.source).map(|()| loaded)
}

fn unused_path() -> PathBuf {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    format!("/run/file-{}", COUNT.fetch_add(1, Ordering::Relaxed)).into()
}

/// Makes `folder` a copy of what the image has at `path`, as container engines do for a new volume. It
/// belongs to `owner`, unless the image gives it to another user than root.
pub fn seed(image: &Path, path: &Path, owner: &User, folder: &Path) -> io::Result<()> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let original =
        match openat2(File::open(image)?, path, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
            Err(rustix::io::Errno::NOENT) => {
                fs::create_dir(folder)?;
                return chown(folder, Some(owner.uid), Some(owner.gid));
            }
            opened => {
                File::from(opened.cannot(format_args!("open the folder {}", path.display()))?)
            }
        };
    let (reader, writer) = io::pipe()?;
    let source = PathBuf::from(format!("/proc/self/fd/{}/.", original.as_raw_fd()));
    thread::scope(|scope| {
        let packing = scope.spawn(move || pack(&source, &mut &writer));
        let unpacked = unpack(&reader, folder).and(io::copy(&mut &reader, &mut io::sink()));
        unpacked.and(packing.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into())))
    })?;
    let it = original.metadata()?;
    let (uid, gid) = if it.uid() == 0 { (owner.uid, owner.gid) } else { (it.uid(), it.gid()) };
    chown(folder, Some(uid), Some(gid))?;
    fs::set_permissions(folder, it.permissions())
}

/// Whether the file system has less than a hundredth of its blocks left, or no inode.
pub fn is_full(folder: &Path) -> io::Result<bool> {
    let it = statvfs(folder)?;
    Ok(it.f_bavail <= it.f_blocks / 100 || it.f_favail == 0)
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
    pack(Path::new(ANALYSIS), out)
}

fn pack(folder: &Path, out: &mut dyn Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(out);
    archive.follow_symlinks(false);
    archive.sparse(true);
    archive.append_dir_all(".", folder)?;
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
            chown(&path, id(header.uid()?), id(header.gid()?))?;
            fs::set_permissions(&path, Permissions::from_mode(header.mode()?))?;
        }
    }
    Ok(())
}
