//! Calls in which a hardened file stands in for an original, or the original for the launcher.

use core::ffi::CStr;

use cfx_abi::manifest::Kind;
use cfx_abi::syscalls::Signature;
use linux_raw_sys::errno::{EACCES, ENOENT};
use linux_raw_sys::general::{
    __NR_open, __NR_openat2, __NR_readlink, __NR_unlink, AT_FDCWD, O_CLOEXEC, O_CREAT, O_EXCL,
    O_LARGEFILE,
};

use super::bounce::Bounce;
use super::marshal;
use crate::linux::{self, Arguments, Errno, Result};
use crate::manifest::Path;
use crate::memory::{access, shared_objects};
use crate::message::{Shown, say};
use crate::modules::module_for;
use crate::process::settings;
use crate::signals::interruptible_call;
use crate::sources;
use crate::thread::Thread;

const OWN_EXECUTABLE: &CStr = c"/proc/self/exe";

/// When the loader opens a library, it gets the hardened copy. Anyone else gets the original.
pub fn open(thread: &mut Thread, number: u32, mut arguments: Arguments) -> Result {
    let position = usize::from(number != __NR_open);
    let (manifest, mut bounce) = (&settings().manifest, Bounce::of(thread));
    let mut copy = bounce.copy_in_path(arguments[position])?;
    let (address, path) = (copy.address, copy.text());
    let is_loading = arguments[position + 1] as u32 & !O_LARGEFILE == O_CLOEXEC
        && (position == 0 || arguments[0] as i32 == AT_FDCWD)
        && is_loader(thread, path);
    let makes_object = arguments[position + 1] as u32 & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL
        && shared_objects::is_named_by(path)
        && access::has_secret(arguments[position], path.count_bytes() as u64)
        && shared_objects::are_wanted();
    let module = is_loading.then(|| module_for(path)).flatten();
    let hardened = module.and_then(|module| manifest.path(module, Kind::Module));
    let program = names_launcher(path).then(|| manifest.module_marked(Kind::IsProgram));
    let original = program.flatten().map(|program| manifest.original(program));
    let substitute = hardened.as_ref().map(Path::as_c_str).or(original);
    arguments[position] = substitute.map_or(address, |path| path.as_ptr() as u64);
    thread.last_opened = module.unwrap_or(thread.last_opened);
    // SAFETY: the kernel only reads the path.
    let result = unsafe { interruptible_call(number, &arguments) };
    if let (Some(hardened), Err(error @ Errno(ENOENT | EACCES))) = (&hardened, result)
        && linux::identity_of(path).is_ok()
    {
        let (path, hardened) = (Shown(path), Shown(hardened.as_c_str()));
        say(format_args!("{path} cannot be loaded, since {hardened} is out of reach: {error}"));
    }
    if let (true, Ok(descriptor)) = (makes_object, result) {
        shared_objects::adopt(descriptor);
    }
    let folder = if position == 0 { AT_FDCWD } else { arguments[0] as i32 };
    result.inspect(|descriptor| match module {
        Some(_) => sources::created(*descriptor),
        None => sources::opened(*descriptor, folder, path),
    })
}

/// `unlink`
pub fn remove(thread: &mut Thread, path: u64) -> Result {
    let mut bounce = Bounce::of(thread);
    let mut copy = bounce.copy_in_path(path)?;
    let (address, path) = (copy.address, copy.text());
    // SAFETY: the kernel only reads the path.
    let unlink = || unsafe { interruptible_call(__NR_unlink, &[address, 0, 0, 0, 0, 0]) };
    if shared_objects::is_named_by(path) { shared_objects::remove(path, unlink) } else { unlink() }
}

/// `openat2`
pub fn open_with_rules(thread: &mut Thread, arguments: Arguments, signature: Signature) -> Result {
    let descriptor = marshal::call(thread, __NR_openat2, arguments, signature)?;
    let mut bounce = Bounce::of(thread);
    let mut path = bounce.copy_in_path(arguments[1]).unwrap_or_default();
    sources::opened(descriptor, arguments[0] as i32, path.text());
    Ok(descriptor)
}

/// A static program is its own loader, so there only the name tells that a library is being loaded.
fn is_loader(thread: &Thread, path: &CStr) -> bool {
    let loader = &settings().loader;
    if loader.is_empty() {
        path.to_bytes().windows(3).any(|part| part == b".so")
    } else {
        loader.contains(&thread.pages.staging.resume)
    }
}

/// The loader's own message would not say why it cannot map a library. A JIT compiler that is refused
/// falls back by itself, and needs none.
pub fn explain_refused_library(thread: &Thread, descriptor: u64) {
    // A static program is its own loader.
    let loader = &settings().loader;
    if !loader.is_empty() && !loader.contains(&thread.pages.staging.resume)
        || (descriptor as i32) < 0
    {
        return;
    }
    let path = Path::of_descriptor(descriptor as u32);
    let path = path.as_ref().map_or(c"a library", Path::as_c_str);
    say(format_args!(
        "{} was not hardened and cannot be loaded; harden again with --module and its path",
        Shown(path)
    ));
}

/// Whether `path` is `/proc/self/exe` under any of its names.
fn names_launcher(path: &CStr) -> bool {
    let (name, identity) = (path.to_bytes(), |path| linux::identity_of(path).ok());
    path == OWN_EXECUTABLE
        || name.starts_with(b"/proc/")
            && name.ends_with(b"/exe")
            && identity(path).is_some_and(|file| Some(file) == identity(OWN_EXECUTABLE))
}

/// Programs find their data, and loaders `$ORIGIN`, from `/proc/self/exe`.
pub fn read_link(
    thread: &mut Thread,
    number: u32,
    arguments: Arguments,
    signature: Signature,
) -> Result {
    let position = usize::from(number != __NR_readlink);
    let [path, into, capacity] = [0, 1, 2].map(|offset| arguments[position + offset]);
    let manifest = &settings().manifest;
    if capacity as i32 > 0
        && names_launcher(Bounce::of(thread).copy_in_path(path)?.text())
        && let Some(program) = manifest.module_marked(Kind::IsProgram)
    {
        let original = manifest.original(program).to_bytes();
        let length = original.len().min(capacity as u32 as usize);
        return access::write_bytes(into, &original[..length]).map(|()| length as u64);
    }
    marshal::call(thread, number, arguments, signature)
}
