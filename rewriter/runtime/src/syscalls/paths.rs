//! Calls in which a hardened file stands in for an original, or the original for the launcher.

use core::ffi::CStr;
use core::fmt::Write;

use cfx_abi::manifest::Kind;
use linux_raw_sys::errno::{EACCES, ENOENT};
use linux_raw_sys::general::{__NR_open, __NR_readlink, AT_FDCWD, O_CLOEXEC, O_LARGEFILE};

use super::bounce::Bounce;
use super::marshal;
use super::signature::Signature;
use crate::linux::{self, Arguments, Errno, PATH_MAX, Result};
use crate::manifest::Path;
use crate::memory::access;
use crate::message::{Line, Shown, say};
use crate::modules::module_for;
use crate::process::settings;
use crate::signals::interruptible_call;
use crate::thread::Thread;

const OWN_EXECUTABLE: &CStr = c"/proc/self/exe";

/// When the loader opens a library, it gets the hardened copy. Anyone else gets the original.
pub fn open(thread: &mut Thread, number: u32, mut arguments: Arguments) -> Result {
    let position = usize::from(number != __NR_open);
    let (manifest, mut bounce) = (&settings().manifest, Bounce::of(thread));
    let mut copy = bounce.copy_in_string(arguments[position])?;
    let (address, path) = (copy.address, copy.text());
    let is_loading = arguments[position + 1] as u32 & !O_LARGEFILE == O_CLOEXEC
        && (position == 0 || arguments[0] as i32 == AT_FDCWD)
        && is_loader(thread, path);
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
    result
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
    let (mut link, mut path) = (Line::default(), [0_u8; PATH_MAX]);
    let _ = write!(link, "/proc/self/fd/{}\0", descriptor as i32);
    // SAFETY: the kernel reads the link's name, and writes only within `path`, short of its last byte.
    let named = unsafe { syscall!(__NR_readlink, link.as_ptr(), path.as_mut_ptr(), PATH_MAX - 1) };
    let path =
        named.ok().and_then(|_| CStr::from_bytes_until_nul(&path).ok()).unwrap_or(c"a library");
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
        && names_launcher(Bounce::of(thread).copy_in_string(path)?.text())
        && let Some(program) = manifest.module_marked(Kind::IsProgram)
    {
        let original = manifest.original(program).to_bytes();
        let length = original.len().min(capacity as u32 as usize);
        return access::write_bytes(into, &original[..length]).map(|()| length as u64);
    }
    marshal::call(thread, number, arguments, signature)
}
