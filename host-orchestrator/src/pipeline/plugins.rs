//! Modules that a process may load on a path that the analysis did not see.
//!
//! A hardened process can run no untranslated code, so these are hardened ahead of need.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::linking::{Linker, Object, Process};

/// What `library` may `dlopen` in `process`, as far as it exists.
pub fn of(linker: &Linker, process: &Process, library: &Object) -> Vec<PathBuf> {
    match library.soname.as_deref() {
        Some("libc.so.6") => {
            // glibc loads libgcc_s to unwind: for `pthread_cancel`, `pthread_exit` and `backtrace`.
            let names = name_services(linker).into_iter().chain(["libgcc_s.so.1".to_owned()]);
            let libraries = names.filter_map(|name| linker.find(process, library, &name));
            libraries.chain(beside(linker, library, "gconv")).collect()
        }
        Some(name) if name.starts_with("libcrypto.so") => {
            [beside(linker, library, "ossl-modules"), beside(linker, library, "engines*")].concat()
        }
        _ => Vec::new(),
    }
}

/// The libraries of the services in nsswitch.conf, and of those that glibc uses without it.
fn name_services(linker: &Linker) -> BTreeSet<String> {
    let lines = linker.root().settings(Path::new("/etc/nsswitch.conf"));
    let lists = lines.iter().filter_map(|line| Some(line.split_once(':')?.1));
    // Actions such as `[NOTFOUND=return]` give names that no file has.
    let services = lists.flat_map(|list| list.split([' ', '\t', '[', ']']));
    services.chain(["files", "dns"]).map(|service| format!("libnss_{service}.so.2")).collect()
}

/// The shared objects in the matching folders beside `library`, or at the same place under `/usr`.
fn beside(linker: &Linker, library: &Object, folder_pattern: &str) -> Vec<PathBuf> {
    let root = linker.root();
    let home = library.path.with_file_name("");
    let under_usr = Path::new("/usr").join(home.strip_prefix("/").unwrap_or(&home));
    let folders = [home, under_usr].into_iter().flat_map(|at| root.matching(&at, folder_pattern));
    folders.flat_map(|folder| root.matching(&folder, "*.so")).collect()
}
