//! What this process was started with.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs, io};

use sha2::{Digest, Sha256};

pub const EXECUTABLE: &str = "/proc/self/exe";

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// The folder that holds all of the user's caches.
pub fn cache_folder() -> Option<PathBuf> {
    (variable("CFX_CACHE_DIR").map(PathBuf::from))
        .or_else(|| Some(Path::new(&variable("XDG_CACHE_HOME")?).join("cfx")))
        .or_else(|| Some(Path::new(&variable("HOME")?).join(".cache/cfx")))
}

/// Replaces a leading `~` with the user's home folder.
pub fn with_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

/// The file is large, so it is read once.
pub fn executable_sha256() -> io::Result<[u8; 32]> {
    static HASH: OnceLock<[u8; 32]> = OnceLock::new();
    if let Some(hash) = HASH.get() {
        return Ok(*hash);
    }
    let hash = Sha256::digest(fs::read(EXECUTABLE)?).into();
    Ok(*HASH.get_or_init(|| hash))
}
