//! Modules that a process may load on a path that the analysis did not see.
//!
//! A hardened process can run no untranslated code, so these are hardened ahead of need. A file that
//! mentions `dlopen` may load the libraries and module folders that it names, and those in a library
//! folder that is named after it. Whoever loaded one module from a folder may load its neighbours.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::linking::{Linker, Object, Process};
use crate::system::root::Root;

const LIBRARY_FOLDERS: [&str; 4] =
    ["/usr/lib", "/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/local/lib"];

/// What `host` may `dlopen` in `process`, as far as it exists.
pub fn of(linker: &Linker, process: &Process, host: &Object) -> Vec<PathBuf> {
    let root = linker.root();
    let bytes = root.read(&host.path).unwrap_or_default();
    if !bytes.windows(6).any(|word| word == b"dlopen") {
        return Vec::new();
    }
    let find = |name: &str| linker.find(process, host, name);
    let names = path_like_words(&bytes);
    let files = names.iter().filter(|name| is_library_name(name)).filter_map(|name| find(name));
    let mut found: Vec<_> = files.filter(|file| is_elf(root, file)).collect();
    if host.soname.as_deref() == Some("libc.so.6") {
        found.extend(name_services(root).iter().filter_map(|name| find(name)));
    }
    let named = names.iter().map(PathBuf::from).filter(|folder| is_module_folder(folder));
    found.extend(named.chain(namesake_folders(host)).flat_map(|folder| within(root, &folder)));
    found
}

/// The modules beside one that the analysis saw loaded, unless the loader finds it among the libraries.
pub fn beside(linker: &Linker, process: &Process, loaded: &Object) -> Vec<PathBuf> {
    let root = linker.root();
    let file_name = loaded.path.file_name().map(|name| name.to_string_lossy());
    let names = loaded.soname.as_deref().into_iter().chain(file_name.as_deref());
    let mut by_name = names.filter_map(|name| linker.find(process, &process.program, name));
    let folder = loaded.path.with_file_name("");
    if is_library_folder(&folder)
        || by_name.any(|path| root.canonical(&path).is_ok_and(|path| path == loaded.path))
    {
        return Vec::new();
    }
    root.matching(&folder, "*").into_iter().filter(|path| is_module(root, path)).collect()
}

/// The shared objects at any depth of `folder`. Links to folders are not followed below it.
pub fn within(root: &Root, folder: &Path) -> Vec<PathBuf> {
    let (mut found, mut pending) = (Vec::new(), Vec::from_iter(root.canonical(folder)));
    while let Some(folder) = pending.pop() {
        for entry in root.matching(&folder, "*") {
            let is_link = root.canonical(&entry).ok().as_ref() != Some(&entry);
            // Such a link is there for the link editor.
            let is_for_linking = is_link && name_of(&entry).starts_with("lib");
            if is_module(root, &entry) && !is_for_linking {
                found.push(entry);
            } else if !is_link {
                pending.push(entry);
            }
        }
    }
    found
}

fn path_like_words(bytes: &[u8]) -> BTreeSet<&str> {
    let words = bytes.split(|byte| !byte.is_ascii_alphanumeric() && !b"/._+-".contains(byte));
    let words = words.filter(|word| word.len() > 5).filter_map(|word| str::from_utf8(word).ok());
    words
        .filter(|word| word.starts_with('/') || !word.contains('/') && word.contains(".so"))
        .collect()
}

/// `NAME.so`, perhaps with a version.
fn is_library_name(name: &str) -> bool {
    name.trim_end_matches(|last: char| last.is_ascii_digit() || last == '.').ends_with(".so")
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn is_module(root: &Root, path: &Path) -> bool {
    is_library_name(&name_of(path)) && is_elf(root, path)
}

fn is_elf(root: &Root, path: &Path) -> bool {
    let mut start = [0; 5];
    let read = root.open(path).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && start == *b"\x7fELF\x02"
}

/// One that holds everybody's libraries.
fn is_library_folder(folder: &Path) -> bool {
    let name = name_of(folder);
    matches!(&*name, "lib" | "lib32" | "lib64" | "libexec") || name.contains("-linux-")
}

fn is_module_folder(folder: &Path) -> bool {
    let is_plain = folder.is_absolute() && !folder.iter().any(|name| name == "..");
    let is_for_modules = folder.ancestors().any(is_library_folder)
        || matches!(&*name_of(folder), "modules" | "plugins" | "extensions");
    is_plain && is_for_modules && !is_library_folder(folder)
}

/// For `python3.11` or `libpython3.11.so.1.0`: `python3.11`, `python3` and `python` in each library folder.
fn namesake_folders(host: &Object) -> Vec<PathBuf> {
    let file_name = name_of(&host.path);
    let name = file_name.split(".so").next().unwrap_or_default();
    let name = name.strip_prefix("lib").unwrap_or(name);
    let bare = name.trim_end_matches(|last: char| last.is_ascii_digit() || ".-".contains(last));
    let own_prefix = host.path.ancestors().nth(2).map(|prefix| prefix.join("lib"));
    let homes: Vec<_> = own_prefix.into_iter().chain(LIBRARY_FOLDERS.map(PathBuf::from)).collect();
    let names = [name, name.split('.').next().unwrap_or(name), bare];
    let folders = names.iter().flat_map(|name| homes.iter().map(move |home| home.join(name)));
    folders.filter(|folder| is_module_folder(folder)).collect()
}

/// The libraries of the services in nsswitch.conf, and of those that glibc uses without it.
fn name_services(root: &Root) -> BTreeSet<String> {
    let lines = root.settings(Path::new("/etc/nsswitch.conf"));
    let lists = lines.iter().filter_map(|line| Some(line.split_once(':')?.1));
    // Actions such as `[NOTFOUND=return]` give names that no file has.
    let services = lists.flat_map(|list| list.split([' ', '\t', '[', ']']));
    services.chain(["files", "dns"]).map(|service| format!("libnss_{service}.so.2")).collect()
}
