//! Keeps rewritten modules from one `harden` for the next, by all that decides their contents.
//!
//! An entry becomes code that holds the operator's keys, so it is taken only from a folder that
//! nobody else can write to, and only if its checksum fits its key. Whatever else goes wrong here
//! costs time and nothing more.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::system::environment::{self, variable};
use crate::terminal::progress;

const FOLDER: &str = "modules";
const LIMIT_VARIABLE: &str = "CFX_MODULE_CACHE_MIB";
const DEFAULT_LIMIT_MIB: u64 = 1024;
const UNFINISHED: &str = "unfinished-";

type Hash = [u8; 32];

#[derive(Debug, thiserror::Error)]
#[error("{LIMIT_VARIABLE} must be a whole number of MiB, or 0 for no cache")]
pub struct BadLimit;

pub struct Key(Hash);

pub struct Cache {
    /// Entries are reached through this descriptor, so the folder cannot be swapped once checked.
    folder: File,
    /// The hash of `cfxctl` itself.
    build: Hash,
    most_bytes: u64,
    added_bytes: AtomicU64,
}

impl Cache {
    /// The user's cache, unless it is turned off or cannot be used.
    pub fn of_user() -> Result<Option<Self>, BadLimit> {
        let mebibytes = variable(LIMIT_VARIABLE).map_or(Some(DEFAULT_LIMIT_MIB), |text| {
            text.to_str().and_then(|text| text.parse().ok())
        });
        let most_bytes = mebibytes.ok_or(BadLimit)?.saturating_mul(1 << 20);
        let Some(path) =
            environment::cache_folder().filter(|_| most_bytes > 0).map(|root| root.join(FOLDER))
        else {
            return Ok(None);
        };
        let explain = |cause: &io::Error| {
            progress::line(format_args!("Not using the cache {}: {cause}", path.display()));
        };
        Ok(Self::open(&path, most_bytes).inspect_err(explain).ok())
    }

    fn open(path: &Path, most_bytes: u64) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        // Through a link, somebody else could have us trim another folder of ours.
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let folder = File::options().read(true).custom_flags(flags).open(path)?;
        if !is_private(&folder.metadata()?) {
            return Err(io::Error::other("another user owns it or can write to it"));
        }
        let build = environment::executable_sha256()?;
        Ok(Self { folder, build, most_bytes, added_bytes: AtomicU64::new(0) })
    }

    pub fn key(&self, inputs: &impl Serialize) -> Option<Key> {
        let inputs = serde_json::to_vec(inputs).ok()?;
        Some(Key(Sha256::new_with_prefix(self.build).chain_update(inputs).finalize().into()))
    }

    /// An entry is a checksum, a line of JSON with the facts, and the contents.
    pub fn get<Facts: DeserializeOwned>(&self, key: &Key) -> Option<(Facts, Vec<u8>)> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let mut file = File::options().read(true).custom_flags(flags).open(self.entry(key)).ok()?;
        let is_usable =
            |it: &Metadata| it.is_file() && is_private(it) && it.len() <= self.most_bytes;
        file.metadata().ok().filter(is_usable)?;
        let mut entry = Vec::new();
        file.read_to_end(&mut entry).ok()?;
        let (recorded, rest) = entry.split_first_chunk()?;
        let (line, contents) = rest.split_at(rest.iter().position(|byte| *byte == b'\n')? + 1);
        if checksum(key, line, contents) != *recorded {
            return None;
        }
        let _ = file.set_modified(SystemTime::now());
        Some((serde_json::from_slice(line).ok()?, contents.to_vec()))
    }

    pub fn put(&self, key: &Key, facts: &impl Serialize, contents: &[u8]) {
        let bytes = contents.len() as u64;
        let reserve = |added: u64| Some(added + bytes).filter(|sum| *sum <= self.most_bytes);
        if self.added_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, reserve).is_ok() {
            let _ = self.write(key, facts, contents);
        }
    }

    /// Other runs see an entry whole or not at all. One that a crash cuts short fails its checksum.
    fn write(&self, key: &Key, facts: &impl Serialize, contents: &[u8]) -> io::Result<()> {
        let line = (serde_json::to_string(facts)? + "\n").into_bytes();
        let mut file = tempfile::Builder::new().prefix(UNFINISHED).tempfile_in(self.path())?;
        for part in [&checksum(key, &line, contents)[..], &line, contents] {
            file.write_all(part)?;
        }
        file.persist(self.entry(key))?;
        Ok(())
    }

    /// Removes the entries that were used longest ago, until the rest is within the limit.
    pub fn trim(&self) {
        let listed = fs::read_dir(self.path()).into_iter().flatten().flatten();
        let mut entries: Vec<_> = listed
            .filter(|entry| entry.file_name().to_str().is_some_and(is_entry_name))
            .filter_map(|entry| Some((entry.metadata().ok()?, entry.path())))
            .collect();
        entries.sort_by_key(|(file, _)| (file.mtime(), file.mtime_nsec()));
        let mut kept_bytes = 0u64;
        for (file, path) in entries.iter().rev() {
            kept_bytes = kept_bytes.saturating_add(file.len());
            if kept_bytes > self.most_bytes {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.folder.as_raw_fd()).into()
    }

    fn entry(&self, key: &Key) -> PathBuf {
        self.path().join(hex::encode(key.0))
    }
}

fn is_private(file: &Metadata) -> bool {
    file.uid() == rustix::process::geteuid().as_raw() && file.mode() & 0o022 == 0
}

fn is_entry_name(name: &str) -> bool {
    name.starts_with(UNFINISHED) || hex::decode_to_slice(name, &mut Hash::default()).is_ok()
}

fn checksum(key: &Key, line: &[u8], contents: &[u8]) -> Hash {
    Sha256::new_with_prefix(key.0).chain_update(line).chain_update(contents).finalize().into()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::time::Duration;

    use super::*;

    fn filled(most_bytes: u64) -> (tempfile::TempDir, Cache, [Key; 3]) {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::open(&folder.path().join(FOLDER), most_bytes).unwrap();
        let keys = [0, 1, 2].map(|number| cache.key(&number).unwrap());
        keys.iter().for_each(|key| cache.put(key, &"two\nlines", &[b'\n'; 1000]));
        (folder, cache, keys)
    }

    fn holds(cache: &Cache, key: &Key) -> bool {
        let found = cache.get::<String>(key);
        found.inspect(|it| assert_eq!(*it, ("two\nlines".into(), vec![b'\n'; 1000]))).is_some()
    }

    #[test]
    fn a_damaged_misplaced_or_exposed_entry_is_not_used() {
        let (_folder, cache, [key, other, _]) = filled(1 << 20);
        let (path, whole) = (cache.entry(&key), fs::read(cache.entry(&key)).unwrap());
        for at in [0, 31, 32, 40, 44, 45, whole.len() - 1] {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped, &whole[..at]] {
                fs::write(&path, damaged).unwrap();
                assert!(!holds(&cache, &key), "{at}");
            }
        }
        fs::copy(cache.entry(&other), &path).unwrap();
        assert!(!holds(&cache, &key));
        fs::write(&path, whole).unwrap();
        assert!(holds(&cache, &key));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o620)).unwrap();
        assert!(!holds(&cache, &key));
    }

    #[test]
    fn another_build_shares_no_entry() {
        let (_folder, mut cache, _) = filled(1 << 20);
        assert!(holds(&cache, &cache.key(&0).unwrap()));
        cache.build[0] ^= 1;
        assert!(!holds(&cache, &cache.key(&0).unwrap()));
    }

    #[test]
    fn trimming_keeps_what_was_used_last_and_what_is_not_ours() {
        let (_folder, mut cache, keys) = filled(1 << 20);
        let notes = cache.path().join("notes");
        fs::write(&notes, [0; 5000]).unwrap();
        for (key, seconds) in keys.iter().zip(1..) {
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            File::open(cache.entry(key)).unwrap().set_modified(time).unwrap();
        }
        assert!(holds(&cache, &keys[0]));
        cache.most_bytes = 2500;
        cache.trim();
        assert_eq!(keys.map(|key| holds(&cache, &key)), [true, false, true]);
        assert!(notes.exists());
    }

    #[test]
    fn one_run_adds_no_more_than_the_limit() {
        let (_folder, cache, keys) = filled(2500);
        assert_eq!(keys.map(|key| holds(&cache, &key)), [true, true, false]);
    }

    #[test]
    fn a_link_or_a_folder_that_others_can_write_to_is_refused() {
        let (folder, ..) = filled(1 << 20);
        let (path, link) = (folder.path().join(FOLDER), folder.path().join("link"));
        symlink(&path, &link).unwrap();
        assert!(Cache::open(&link, 1).is_err());
        fs::set_permissions(&path, fs::Permissions::from_mode(0o1777)).unwrap();
        assert!(Cache::open(&path, 1).is_err());
    }
}
