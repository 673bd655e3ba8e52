//! Decides which input is secret.
//!
//! A descriptor is judged by what it refers to when it is read, so no `dup`, `fork`, `accept` or
//! spelling of a path needs to be followed.

use alloc::ffi::CString;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cfx_abi::layout::is_thread_block;
use cfx_journal::records::{PublicFile, Source, SourceKind};
use linux_raw_sys::general::{
    AT_FDCWD, GRND_NONBLOCK, S_IFCHR, S_IFDIR, S_IFMT, S_IFREG, S_IFSOCK, stat,
};
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_UNIX};
use spin::Once;

use super::exec;
use crate::commons::inode_key;
use crate::platform::{Mutex, linux, recover_after_fork, stack_pointer};
use crate::process::process;

/// The device numbers of `/dev/random` and `/dev/urandom`.
const RANDOM_DEVICES: [u64; 2] = [0x108, 0x109];

/// A buffer this close above the stack pointer is a local variable.
const STACK_REACH: u64 = 1 << 20;

struct Named {
    record: &'static Source,
    path: CString,
    /// For a folder, its path without links, and with a final slash.
    folder: Once<Vec<u8>>,
}

/// A device and an inode.
type Identity = (u64, u64);

static NAMED: Once<Vec<Named>> = Once::new();

/// Every file that a secret path has led to, with its position in [`NAMED`]. A file stays secret after
/// it is unlinked or a `chroot` hides it.
static FILES: Mutex<Vec<(usize, Identity)>> = Mutex::new(Vec::new());

/// The same for the addresses of sockets. A relative one means something else after a `chdir`.
static SOCKETS: Mutex<Vec<(usize, Vec<u8>)>> = Mutex::new(Vec::new());

static MALLOC_HAS_KEY: AtomicBool = AtomicBool::new(false);

/// Descriptors are named by their numbers in the launched command, not in its children.
pub fn start(was_launched: bool) {
    let journal = process().journal;
    let entries = journal.entries::<Source>().take(journal.header.sources.get() as usize);
    let named = entries.map(|entry| Named {
        record: entry.fields,
        path: CString::new(entry.tail()).unwrap_or_default(),
        folder: Once::new(),
    });
    for Named { record, .. } in NAMED.call_once(|| named.collect()) {
        if was_launched
            && record.is(SourceKind::Descriptor)
            && let Some(status) = linux::descriptor_status(record.number.get() as u32)
        {
            record.device.set(status.st_dev);
            record.inode.set(status.st_ino);
        }
    }
    identify_files();
}

pub fn after_fork() {
    recover_after_fork(&FILES);
    recover_after_fork(&SOCKETS);
}

fn named() -> impl Iterator<Item = (usize, &'static Named)> {
    NAMED.get().into_iter().flatten().enumerate()
}

/// Each source with its path or name.
pub fn all() -> impl Iterator<Item = (&'static Source, &'static CStr)> {
    named().map(|(_, source)| (source.record, source.path.as_c_str()))
}

/// Looks the secret paths up again, because the program may create or replace its key.
pub fn identify_files() {
    for (position, source) in named().filter(|(_, source)| source.record.is(SourceKind::File)) {
        match linux::path_status(&source.path) {
            Some(status) if status.st_mode & S_IFMT == S_IFDIR => {
                let find = || linux::folder_path(AT_FDCWD as u64, &source.path).ok_or(());
                let _ = source.folder.try_call_once(find);
            }
            Some(status) => remember(position, &status),
            None => {}
        }
    }
}

fn remember(position: usize, status: &stat) {
    let mut files = FILES.lock();
    if !files.contains(&(position, identity(status))) {
        files.push((position, identity(status)));
    }
}

/// For a file that has just been opened by the path at `path`, from `start`. A link in a secret folder is
/// secret wherever it leads.
pub fn identify_in_folders(descriptor: u32, start: u64, path: u64) {
    if named().all(|(_, source)| !source.folder.is_completed()) {
        return;
    }
    let mut parent = exec::string_at(path);
    parent.truncate(parent.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1));
    parent.push(b'.');
    let parent = CString::new(parent).ok().and_then(|parent| linux::folder_path(start, &parent));
    let Some(status) = linux::descriptor_status(descriptor) else { return };
    for path in [parent, linux::descriptor_path(descriptor)].into_iter().flatten() {
        remember_if_in_folder(&path, &status);
    }
}

fn remember_if_in_folder(path: &[u8], status: &stat) {
    for (position, Named { folder, .. }) in named() {
        if status.st_mode & S_IFMT == S_IFREG && folder.get().is_some_and(|it| path.starts_with(it))
        {
            remember(position, status);
        }
    }
}

/// For a socket that has just been bound.
pub fn identify_socket(descriptor: u32) {
    let Some(address) = linux::local_address(descriptor) else { return };
    for (position, Named { record, path, .. }) in named() {
        if record.is(SourceKind::UnixSocket) && is_bound_to(&address, record, path) {
            SOCKETS.lock().push((position, address.clone()));
        }
    }
}

/// Whether the `len` bytes that were just taken from a descriptor are secret.
pub fn yields_secrets(descriptor: u32, len: u64) -> bool {
    let Some(status) = linux::descriptor_status(descriptor) else { return false };
    let kind = status.st_mode & S_IFMT;
    let address = (kind == S_IFSOCK).then(|| linux::local_address(descriptor)).flatten();
    // An inherited descriptor was opened out of sight.
    if kind == S_IFREG && named().any(|(_, source)| source.folder.is_completed()) {
        remember_if_in_folder(&linux::descriptor_path(descriptor).unwrap_or_default(), &status);
    }
    if process().secret_randomness && kind == S_IFCHR && RANDOM_DEVICES.contains(&status.st_rdev) {
        process().count_drawn(len);
        return true;
    }
    let mut secret = false;
    for (position, Named { record, path, .. }) in named() {
        let matches = if record.is(SourceKind::File) {
            FILES.lock().contains(&(position, identity(&status)))
        } else if record.is(SourceKind::Descriptor) {
            (record.device.get(), record.inode.get()) == identity(&status)
        } else if record.is(SourceKind::Variable) || record.is(SourceKind::Suspect) {
            false
        } else {
            address.as_ref().is_some_and(|address| {
                SOCKETS.lock().iter().any(|known| (known.0, &known.1) == (position, address))
                    || is_bound_to(address, record, path)
            })
        };
        if matches {
            record.bytes_read.add(len);
            secret = true;
        }
    }
    if secret {
        process().count_entered(len);
    }
    secret |= process().commons.channels.carries_secrets(descriptor, &status);
    if !secret && len > 0 && kind == S_IFREG && !process().is_hardened {
        note_public(descriptor, &status);
    }
    secret
}

/// A hardened program takes all other files for secret.
fn note_public(descriptor: u32, status: &stat) {
    let (known, key) = (&process().commons.public_files, inode_key(status.st_dev, status.st_ino));
    if status.st_nlink > 0 && known.position(key).is_none() && known.insert(key).is_some() {
        process().append::<PublicFile>(&linux::descriptor_path(descriptor).unwrap_or_default());
    }
}

/// An accepted connection has the local address of its listener.
fn is_bound_to(address: &[u8], source: &Source, path: &CStr) -> bool {
    let Some((family, rest)) = address.split_first_chunk() else { return false };
    match (u16::from_le_bytes(*family).into(), rest) {
        (AF_INET | AF_INET6, &[high, low, ..]) if source.is(SourceKind::TcpPort) => {
            source.number.get() == u16::from_be_bytes([high, low]).into()
        }
        (AF_UNIX, [0, abstract_name @ ..]) => {
            path.to_bytes().strip_prefix(b"@") == Some(abstract_name)
        }
        (AF_UNIX, _) => CStr::from_bytes_until_nul(rest).is_ok_and(|bound| {
            bound == path || identity_at(bound).is_some_and(|it| Some(it) == identity_at(path))
        }),
        _ => false,
    }
}

/// Whether the bytes that `getrandom` put at `address` are secret.
pub fn is_secret_randomness(address: u64, len: u64, flags: u64) -> bool {
    let process = process();
    // glibc's malloc draws eight bytes without blocking, once, into a static variable. It stores them
    // in every freed chunk, which would make the whole heap secret.
    let may_be_malloc = len == 8 && flags as u32 == GRND_NONBLOCK;
    let is_exempt = if process.is_hardened {
        // The runtime makes every call with a buffer of its own, so no more can be told.
        may_be_malloc || is_thread_block(address)
    } else {
        may_be_malloc
            && stack_pointer().is_none_or(|stack| address.abs_diff(stack) > STACK_REACH)
            && !MALLOC_HAS_KEY.swap(true, Relaxed)
    };
    let is_secret = process.secret_randomness && !is_exempt;
    if is_secret {
        process.count_drawn(len);
    }
    is_secret
}

fn identity(status: &stat) -> Identity {
    (status.st_dev, status.st_ino)
}

fn identity_at(path: &CStr) -> Option<Identity> {
    linux::path_status(path).as_ref().map(identity)
}
