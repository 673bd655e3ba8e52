//! Where glibc's and musl's loaders look for a library that no search path of the program holds.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::path::{Path, PathBuf};

use crate::system::root::Root;

const GLIBC_DEFAULTS: [&str; 6] = [
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
];
const MUSL_DEFAULTS: [&str; 3] = ["/lib", "/usr/local/lib", "/usr/lib"];
const DEEPEST_INCLUDE: u32 = 4;
/// Entries of the cache may share one string, so a longer one would be paid for many times.
const LONGEST_PATH: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loader {
    Glibc,
    Musl,
}

impl Loader {
    pub fn of(interpreter: &Path) -> Self {
        let name = interpreter.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with("ld-musl") { Self::Musl } else { Self::Glibc }
    }

    /// musl's loader is its C library, and answers for the libraries that glibc splits off.
    pub fn provides(self, name: &str) -> bool {
        let stem = name.strip_prefix("lib").and_then(|name| name.split_once('.'));
        let own = ["c", "pthread", "rt", "m", "dl", "util", "xnet"];
        self == Self::Musl && stem.is_some_and(|(stem, _)| own.contains(&stem))
    }
}

pub struct SystemPaths {
    cache: BTreeMap<String, PathBuf>,
    glibc: Vec<PathBuf>,
    musl: Vec<PathBuf>,
}

impl SystemPaths {
    pub fn of(root: &Root) -> Self {
        let cache = root.read(Path::new("/etc/ld.so.cache")).unwrap_or_default();
        // ld.so.conf reaches the loader only through the cache, so it cannot outrank the defaults.
        let mut glibc = GLIBC_DEFAULTS.map(PathBuf::from).to_vec();
        glibc.extend(configured(root, Path::new("/etc/ld.so.conf"), 0, &mut BTreeSet::new()));
        let lines = root.settings(Path::new("/etc/ld-musl-x86_64.path"));
        let mut musl: Vec<_> = lines.iter().flat_map(std::env::split_paths).collect();
        if musl.is_empty() {
            musl = MUSL_DEFAULTS.map(PathBuf::from).to_vec();
        }
        Self { cache: parse_cache(&cache).unwrap_or_default(), glibc, musl }
    }

    pub fn candidates(&self, loader: Loader, name: &str) -> Vec<PathBuf> {
        let (cached, folders) = match loader {
            Loader::Glibc => (self.cache.get(name).cloned(), &self.glibc),
            Loader::Musl => (None, &self.musl),
        };
        cached.into_iter().chain(folders.iter().map(|folder| folder.join(name))).collect()
    }
}

fn configured(root: &Root, file: &Path, depth: u32, read: &mut BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    if !root.canonical(file).is_ok_and(|file| read.insert(file)) {
        return folders;
    }
    for line in root.settings(file) {
        match line.split_once(char::is_whitespace) {
            Some(("include", patterns)) if depth < DEEPEST_INCLUDE => {
                for pattern in patterns.split_whitespace().map(|path| file.with_file_name(path)) {
                    let name = pattern.file_name().unwrap_or_default().to_string_lossy();
                    for included in root.matching(&pattern.with_file_name(""), &name) {
                        folders.extend(configured(root, &included, depth + 1, read));
                    }
                }
            }
            _ if line.starts_with('/') => folders.push(line.into()),
            _ => {}
        }
    }
    folders
}

/// The x86-64 entries of `ld.so.cache` that need no particular processor.
fn parse_cache(file: &[u8]) -> Option<BTreeMap<String, PathBuf>> {
    const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
    const HEADER_SIZE: usize = 48;
    const ENTRY_SIZE: usize = 24;
    const X86_64_LIBRARY: usize = 0x303;
    // A table in the older format may come first.
    let cache = &file[file.windows(MAGIC.len()).position(|bytes| bytes == MAGIC)?..];
    let word = |bytes: &[u8], at: usize| {
        usize::try_from(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?)).ok()
    };
    let text = |at: usize| {
        let rest = cache.get(at..)?;
        CStr::from_bytes_until_nul(rest.get(..LONGEST_PATH).unwrap_or(rest)).ok()?.to_str().ok()
    };
    let mut libraries = BTreeMap::new();
    for entry in cache.get(HEADER_SIZE..)?.chunks_exact(ENTRY_SIZE).take(word(cache, MAGIC.len())?)
    {
        if word(entry, 0)? == X86_64_LIBRARY && entry.ends_with(&[0; 8]) {
            let (name, path) = (text(word(entry, 4)?)?, text(word(entry, 8)?)?);
            libraries.entry(name.to_owned()).or_insert_with(|| path.into());
        }
    }
    Some(libraries)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn this_machines_cache_names_its_libc_and_a_damaged_one_does_not_panic() {
        let cache = fs::read("/etc/ld.so.cache").unwrap();
        assert!(parse_cache(&cache).unwrap()["libc.so.6"].ends_with("x86_64-linux-gnu/libc.so.6"));
        for length in 0..200 {
            assert!(parse_cache(&cache[..length]).is_none_or(|libraries| libraries.is_empty()));
        }
    }

    #[test]
    fn includes_are_followed_and_may_loop() {
        let folder = tempfile::tempdir().unwrap();
        let etc = folder.path().join("etc");
        fs::create_dir_all(etc.join("conf.d")).unwrap();
        fs::write(etc.join("ld.so.conf"), "include conf.d/*.conf\n").unwrap();
        fs::write(
            etc.join("conf.d/a.conf"),
            "/opt/a # why\n".to_owned() + &"include /etc/ld.so.conf a.conf\n".repeat(500),
        )
        .unwrap();
        fs::write(etc.join("conf.d/b.off"), "/opt/b\n").unwrap();
        let paths = SystemPaths::of(&Root::new(folder.path(), Path::new("/")));
        let candidates = paths.candidates(Loader::Glibc, "libx.so");
        assert!(candidates.contains(&"/opt/a/libx.so".into()));
        assert!(!candidates.contains(&"/opt/b/libx.so".into()));
    }
}
