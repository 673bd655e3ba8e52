//! Whether something listens where a server on this machine is expected to.

use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cfx_formats::listeners::Listeners;
use cfx_formats::workload::Ready;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("something already listens on {0}, and would get the exercises; stop it first")]
    Taken(String),
    #[error("{0} is not a socket; to wait for a file, give --ready-run 'test -s FILE'")]
    NotASocket(PathBuf),
    #[error("cannot list the listening sockets: {0}")]
    Unlisted(#[from] io::Error),
}

pub fn check_vacant(conditions: &[Ready]) -> Result<(), Error> {
    for ready in conditions {
        if is_heard(ready)? {
            return Err(Error::Taken(subject(ready)));
        }
    }
    Ok(())
}

/// False for a command, which the caller has to run.
pub fn is_heard(ready: &Ready) -> Result<bool, Error> {
    match ready {
        Ready::Port(port) => Ok(Listeners::now()?.on_port(port.get()).next().is_some()),
        Ready::Socket(path) if !path.0.exists() => Ok(false),
        Ready::Socket(path) if !is_socket(&path.0) => Err(Error::NotASocket(path.0.clone())),
        // The kernel lists the name that was bound, which may be relative or since have changed.
        Ready::Socket(path) => {
            Ok(Listeners::now()?.unix.contains(&path.0) || UnixStream::connect(&path.0).is_ok())
        }
        Ready::Run(_) => Ok(false),
    }
}

pub fn unmet(ready: &Ready) -> String {
    match ready {
        Ready::Run(_) => format!("{} has not succeeded", subject(ready)),
        _ => format!("nothing listens on {}", subject(ready)),
    }
}

pub fn is_socket(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.file_type().is_socket())
}

fn subject(ready: &Ready) -> String {
    match ready {
        Ready::Port(port) => format!("port {port}"),
        Ready::Socket(path) => path.0.display().to_string(),
        Ready::Run(line) => format!("`{line}`"),
    }
}
