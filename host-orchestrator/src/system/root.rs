//! A file system as a program sees it: this machine's, or an unpacked image's.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::{env, fs, io};

use rustix::io::Errno;

/// The kernel's own limit.
const MOST_LINKS: usize = 40;

/// Paths given to it and returned by it are the program's. No path leads outside the folder.
#[derive(Clone, Debug)]
pub struct Root {
    folder: PathBuf,
    working_folder: PathBuf,
}

impl Root {
    /// `folder` is where the program's `/` is for us. Relative paths start at `working_folder`.
    pub fn new(folder: &Path, working_folder: &Path) -> Self {
        Self { folder: folder.into(), working_folder: Path::new("/").join(working_folder) }
    }

    pub fn absolute(&self, path: &Path) -> PathBuf {
        self.working_folder.join(path).components().collect()
    }

    /// The absolute path of an existing file, free of symbolic links.
    pub fn canonical(&self, path: &Path) -> io::Result<PathBuf> {
        let mut resolved = PathBuf::from("/");
        let mut pending = reversed_names(&self.absolute(path));
        let mut links = 0;
        while let Some(name) = pending.pop() {
            if name == ".." {
                resolved.pop();
                continue;
            }
            let ours = self.ours(&resolved.join(&name));
            if !fs::symlink_metadata(&ours)?.is_symlink() {
                resolved.push(name);
                continue;
            }
            links += 1;
            if links > MOST_LINKS {
                return Err(Errno::LOOP.into());
            }
            let target = fs::read_link(ours)?;
            if target.is_absolute() {
                resolved = "/".into();
            }
            pending.extend(reversed_names(&target));
        }
        Ok(resolved)
    }

    /// Opens a regular file. Anything else could block, or never end.
    pub fn open(&self, path: &Path) -> io::Result<fs::File> {
        let ours = self.ours(&self.canonical(path)?);
        if ours.is_file() {
            fs::File::open(ours)
        } else {
            Err(io::Error::other("not a regular file"))
        }
    }

    pub fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        io::Read::read_to_end(&mut self.open(path)?, &mut bytes)?;
        Ok(bytes)
    }

    /// A configuration file's lines without their comments; none if it cannot be read.
    pub fn settings(&self, path: &Path) -> Vec<String> {
        let bytes = self.read(path).unwrap_or_default();
        let setting = |line: &str| line.split('#').next().unwrap_or_default().trim().to_owned();
        String::from_utf8_lossy(&bytes).lines().map(setting).filter(|s| !s.is_empty()).collect()
    }

    /// The sorted entries of `folder` whose names match a shell pattern.
    pub fn matching(&self, folder: &Path, pattern: &str) -> Vec<PathBuf> {
        let entries = self.canonical(folder).and_then(|folder| fs::read_dir(self.ours(&folder)));
        let (Ok(entries), Ok(pattern)) = (entries, glob::Pattern::new(pattern)) else {
            return Vec::new();
        };
        let names = entries.flatten().map(|entry| entry.file_name());
        let names = names.filter(|name| pattern.matches(&name.to_string_lossy()));
        let mut paths: Vec<_> = names.map(|name| folder.join(name)).collect();
        paths.sort();
        paths
    }

    /// Where a shell with this `PATH` would find `program`. Symbolic links are kept.
    pub fn find_program(&self, program: &Path, search_path: &OsStr) -> Option<PathBuf> {
        if program.as_os_str().as_encoded_bytes().contains(&b'/') {
            return Some(self.absolute(program));
        }
        env::split_paths(search_path)
            .map(|folder| self.absolute(&folder.join(program)))
            .find(|candidate| self.is_executable(candidate))
    }

    pub fn is_executable(&self, path: &Path) -> bool {
        let metadata = self.canonical(path).and_then(|path| fs::metadata(self.ours(&path)));
        metadata.is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    }

    fn ours(&self, canonical: &Path) -> PathBuf {
        self.folder.join(canonical.strip_prefix("/").unwrap_or(canonical))
    }
}

fn reversed_names(path: &Path) -> Vec<OsString> {
    let is_name = |part: &Component| matches!(part, Component::Normal(_) | Component::ParentDir);
    path.components().rev().filter(is_name).map(|part| part.as_os_str().to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_resolve_inside_the_root() {
        let folder = tempfile::tempdir().unwrap();
        let inside = |path: &str| folder.path().join(path);
        fs::create_dir_all(inside("usr/lib")).unwrap();
        fs::write(inside("usr/lib/file"), "inside").unwrap();
        symlink("/usr/lib", inside("lib")).unwrap();
        symlink("../../../../../lib/file", inside("usr/up")).unwrap();
        symlink("loop", inside("loop")).unwrap();
        let root = Root::new(folder.path(), Path::new("/usr"));
        for path in ["/lib/file", "up", "/lib/../lib/./file", "../../usr/up"] {
            assert_eq!(root.canonical(Path::new(path)).unwrap(), Path::new("/usr/lib/file"));
        }
        assert_eq!(root.read(Path::new("up")).unwrap(), b"inside");
        assert!(root.read(Path::new("/loop")).is_err());
        assert!(root.read(Path::new("/../../../etc/passwd")).is_err());
    }
}
