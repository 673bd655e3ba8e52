//! A Unix socket's file outlives its server, and keeps the next run from binding the same path.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::{fs, io};

use cfx_formats::manifest::{Exercising, Invocation};
use cfx_formats::settings::Secrets;
use cfx_formats::workload::Ready;

use super::named_files::named_paths;
use crate::local::running::readiness::is_socket;

/// Paths that the user named and that were vacant before a run. Dead sockets there go with this.
pub struct NewSockets(Vec<PathBuf>);

impl NewSockets {
    pub fn expect(
        invocation: &Invocation,
        exercising: Option<&Exercising>,
        secrets: &Secrets,
    ) -> Self {
        let mut paths = named_paths(invocation);
        paths.extend(secrets.sockets.iter().map(PathBuf::from).filter(|it| it.is_absolute()));
        for ready in exercising.iter().flat_map(|it| &it.ready) {
            if let Ready::Socket(path) = ready {
                paths.push(path.0.clone());
            }
        }
        paths.retain(|path| fs::symlink_metadata(path).is_err());
        Self(paths)
    }
}

impl Drop for NewSockets {
    fn drop(&mut self) {
        for path in self.0.iter().filter(|path| is_socket(path)) {
            let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
            if UnixStream::connect(path).is_err_and(refused) {
                // If it stays, the next run says so.
                let _ = fs::remove_file(path);
            }
        }
    }
}
