//! The files that a command writes: those that its arguments name, and those near them.
//!
//! Other processes may write to the same folders. So cfx never undoes a change to an existing file,
//! and moves only what the command line names and was not there before the first run.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cfx_formats::manifest::Invocation;
use sha2::{Digest, Sha256};

use super::named_files::named_paths;
use super::set_aside::SetAside;
use crate::local::running::capture::Fingerprint;

/// The most entries looked at for one watched folder.
const MOST_ENTRIES: usize = 10_000;

/// Changes whenever a file is written or replaced.
type Stamp = (u64, u64, i64, i64);

pub type Snapshot = BTreeMap<PathBuf, Stamp>;

pub struct Watch {
    named: BTreeSet<PathBuf>,
    /// Watched without their subfolders.
    folders: BTreeSet<PathBuf>,
    /// The named paths that existed before the first run.
    preexisting: BTreeSet<PathBuf>,
    created: BTreeSet<PathBuf>,
    /// The first run may have moved the user's only copy of something here, as `gzip` and `mv` do.
    first_results: SetAside,
}

impl Watch {
    pub fn new(invocation: &Invocation) -> Self {
        // Below a folder that appears during a run (a link, a mount) an old file could look new.
        let in_a_folder = |path: &PathBuf| path.parent().is_some_and(Path::is_dir);
        let named: BTreeSet<_> = named_paths(invocation).into_iter().filter(in_a_folder).collect();
        let parents = named.iter().filter_map(|path| path.parent());
        let folders = parents.chain([&*invocation.working_folder]).map(Path::to_owned).collect();
        let (preexisting, created, first_results) = Default::default();
        let mut watch = Self { named, folders, preexisting, created, first_results };
        watch.preexisting = watch.existing_named();
        watch
    }

    /// Whether an argument names `path`, perhaps short of an extension such as `.sig`.
    pub fn is_named(&self, path: &Path) -> bool {
        self.named.contains(path) || self.named.contains(&path.with_extension(""))
    }

    fn existing_named(&self) -> BTreeSet<PathBuf> {
        let listed = self.folders.iter().flat_map(fs::read_dir).flatten().flatten();
        let listed = listed.map(|entry| entry.path()).filter(|path| self.is_named(path));
        listed.chain(self.named.iter().filter(|path| path.exists()).cloned()).collect()
    }

    pub fn created(&self) -> &BTreeSet<PathBuf> {
        &self.created
    }

    /// Makes room for the next run, since many programs refuse to overwrite their output.
    pub fn clear_created(&mut self) -> io::Result<()> {
        self.created.iter().try_for_each(|path| self.first_results.clear(path))
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut found = Vec::new();
        for folder in &self.folders {
            found.extend(entries(folder).take(MOST_ENTRIES));
        }
        for path in &self.named {
            found.extend(tree(path));
        }
        let stamp = |file: Metadata| (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
        found.into_iter().map(|(path, file)| (path, stamp(file))).collect()
    }

    /// The contents of the files that were written since `before`.
    pub fn written_since(&mut self, before: &Snapshot) -> BTreeMap<PathBuf, Fingerprint> {
        self.created.extend(&self.existing_named() - &self.preexisting);
        let changed =
            self.snapshot().into_iter().filter(|(path, now)| before.get(path) != Some(now));
        changed
            .filter_map(|(path, _)| fingerprint(&path).map(|contents| (path, contents)))
            .collect()
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = (PathBuf, Metadata)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
}

/// `top` and what is below it on the same file system.
fn tree(top: &Path) -> Vec<(PathBuf, Metadata)> {
    let Ok(metadata) = fs::metadata(top) else { return Vec::new() };
    let device = metadata.dev();
    let mut found = vec![(top.to_owned(), metadata)];
    let mut next = 0;
    while let Some((path, metadata)) = found.get(next) {
        if metadata.is_dir() && metadata.dev() == device {
            let room = MOST_ENTRIES.saturating_sub(found.len());
            found.extend(entries(path).take(room));
        }
        next += 1;
    }
    found
}

/// `None` for anything but a readable regular file, and for cfxctl's own log.
fn fingerprint(path: &Path) -> Option<Fingerprint> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let mut logs = ["/proc/self/fd/1", "/proc/self/fd/2"].into_iter().map(Path::new);
    if !path.is_file() || logs.any(|log| identity(log) == identity(path)) {
        return None;
    }
    let mut hash = Sha256::new();
    let file = File::open(path).ok()?;
    // Another process may be appending as fast as we read.
    let length = file.metadata().ok()?.len();
    io::copy(&mut file.take(length), &mut hash).ok()?;
    Some(hash.finalize().into())
}
