//! Which file each instruction came from.
//!
//! The kernel's list of mappings is the authority, because a hardened program maps its code itself.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cfx_journal::Id;
use cfx_journal::records::File;
use dynamorio_sys as dr;
use spin::mutex::SpinMutexGuard;

use crate::platform::{Mutex, maps, recover_after_fork};
use crate::process::{give_up, process};

static MAPPINGS: Mutex<Mappings> =
    Mutex::new(Mappings { executable: Vec::new(), files: BTreeMap::new() });
static STALE: AtomicBool = AtomicBool::new(true);

#[derive(Clone, Copy, Default)]
pub struct Origin {
    /// 0 for code that is in no file.
    pub file: Id,
    file_start: u64,
}

impl Origin {
    pub fn offset_of(self, address: u64) -> u64 {
        address.wrapping_sub(self.file_start)
    }
}

struct Mapping {
    addresses: Range<u64>,
    origin: Origin,
    object: u64,
    is_from_kernel: bool,
}

#[derive(Default)]
struct Mappings {
    executable: Vec<Mapping>,
    files: BTreeMap<Vec<u8>, Id>,
}

impl Mappings {
    fn find(&self, address: u64) -> Option<&Mapping> {
        self.executable.iter().find(|mapping| mapping.addresses.contains(&address))
    }

    fn refresh(&mut self) {
        let mut executable = Vec::new();
        if maps::for_each(|mapping| executable.extend(self.describe(mapping))).is_none() {
            give_up("cannot read /proc/thread-self/maps");
        }
        self.executable = executable;
    }

    fn describe(&mut self, mapping: maps::Mapping) -> Option<Mapping> {
        let maps::Mapping { addresses, is_executable: true, offset, object, path, .. } = mapping
        else {
            return None;
        };
        let start = addresses.start as *const u8;
        // SAFETY: these only look the address up.
        if unsafe { dr::dr_memory_is_dr_internal(start) | dr::dr_memory_is_in_client(start) } != 0 {
            return None;
        }
        let origin = match self.file(path, object) {
            Some(file) => Origin { file, file_start: addresses.start.wrapping_sub(offset) },
            None => Origin::default(),
        };
        let is_from_kernel = path == b"[vdso]" || path == b"[vsyscall]";
        Some(Mapping { addresses, origin, object, is_from_kernel })
    }

    /// A file that stays mapped keeps the name it had, through a `chroot` or a rename.
    fn file(&mut self, path: &[u8], object: u64) -> Option<Id> {
        if let Some(known) = self.executable.iter().find(|it| it.object == object) {
            return Some(known.origin.file).filter(|&file| file != 0);
        }
        (path.starts_with(b"/") && !path.ends_with(b" (deleted)")).then(|| {
            let add = || process().append::<File>(&unescape(path)).id;
            *self.files.entry(path.into()).or_insert_with(add)
        })
    }
}

/// The kernel writes a line break in a path as `\012`.
fn unescape(mut path: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    while let [first, rest @ ..] = path {
        let (byte, rest) = path.strip_prefix(b"\\012").map_or((*first, rest), |rest| (b'\n', rest));
        plain.push(byte);
        path = rest;
    }
    plain
}

pub fn start() {
    // SAFETY: DynamoRIO has loaded the program, and its description is freed once, after use.
    let entry = unsafe {
        let program = dr::dr_get_main_module();
        let entry = program.as_ref().map(|program| program.entry_point as u64);
        dr::dr_free_module_data(program);
        entry
    };
    process().record.program.set(entry.map_or(0, |entry| origin(entry).file));
}

pub fn after_fork() {
    recover_after_fork(&MAPPINGS);
}

/// The program has made some memory executable.
pub fn invalidate() {
    STALE.store(true, Relaxed);
}

fn up_to_date_for(address: u64) -> SpinMutexGuard<'static, Mappings> {
    let mut mappings = MAPPINGS.lock();
    if STALE.swap(false, Relaxed) || mappings.find(address).is_none() {
        mappings.refresh();
    }
    mappings
}

/// DynamoRIO runs whatever is readable. A hardened program counts on a fault when it reaches its
/// original code, and would otherwise go on untranslated.
pub fn must_fault(address: u64) -> bool {
    process().is_hardened && up_to_date_for(address).find(address).is_none()
}

/// The mapping that holds `address`, if it is of a file other than the program.
pub fn library_code(address: u64) -> Option<Range<u64>> {
    let is_library = |it: &&Mapping| ![0, process().record.program.get()].contains(&it.origin.file);
    Some(up_to_date_for(address).find(address).filter(is_library)?.addresses.clone())
}

pub fn origin(address: u64) -> Origin {
    let mappings = up_to_date_for(address);
    let mapping = mappings.find(address);
    if mapping.is_none_or(|mapping| mapping.origin.file == 0 && !mapping.is_from_kernel) {
        process().record.ran_code_outside_files.set(1);
    }
    mapping.map(|mapping| mapping.origin).unwrap_or_default()
}
