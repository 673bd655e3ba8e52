//! Calls in which a hardened file stands in for an original, or the original for the launcher.

use core::ffi::CStr;
use core::fmt::Write;

use cfx_abi::manifest::Kind;
use linux_raw_sys::errno::E2BIG;
use linux_raw_sys::general::{
    __NR_execve, __NR_open, __NR_readlink, AT_FDCWD, O_CLOEXEC, O_LARGEFILE,
};

use super::bounce::{Bounce, Buffer};
use super::marshal::{self, Signature};
use crate::gate::declassified;
use crate::linux::{self, Arguments, Errno, PATH_MAX, Result};
use crate::manifest::Path;
use crate::memory::access;
use crate::message::{Line, Shown, say};
use crate::modules::module_for;
use crate::process::settings;
use crate::signals::interruptible_call;
use crate::thread::Thread;

/// More pointers than fit the kernel's limit on arguments and environment.
const MOST_STRINGS: u64 = 1 << 20;

const OWN_EXECUTABLE: &CStr = c"/proc/self/exe";

fn text(buffer: &mut Buffer) -> &CStr {
    CStr::from_bytes_until_nul(buffer.bytes()).unwrap_or_default()
}

/// When the loader opens a library, it gets the hardened copy. Anyone else gets the original.
pub fn open(thread: &mut Thread, number: u32, mut arguments: Arguments) -> Result {
    let position = usize::from(number != __NR_open);
    let is_loading = settings().loader.contains(&thread.pages.staging.resume)
        && arguments[position + 1] as u32 & !O_LARGEFILE == O_CLOEXEC
        && (position == 0 || arguments[0] as i32 == AT_FDCWD);
    let (manifest, mut bounce) = (&settings().manifest, Bounce::of(thread));
    let mut path = bounce.copy_in_string(arguments[position])?;
    let module = is_loading.then(|| module_for(text(&mut path))).flatten();
    let hardened = module.and_then(|module| manifest.path(module, Kind::Module));
    let program = names_launcher(text(&mut path)).then(|| manifest.module_marked(Kind::IsProgram));
    let original = program.flatten().map(|program| manifest.original(program));
    let substitute = hardened.as_ref().map(Path::as_c_str).or(original);
    arguments[position] = substitute.map_or(path.address, |path| path.as_ptr() as u64);
    thread.last_opened = module.unwrap_or(thread.last_opened);
    // SAFETY: the kernel only reads the path.
    unsafe { interruptible_call(number, &arguments) }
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
        "{} was not hardened and cannot be loaded; harden again with a run that uses it",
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
        && names_launcher(text(&mut Bounce::of(thread).copy_in_string(path)?))
        && let Some(program) = manifest.module_marked(Kind::IsProgram)
    {
        let original = manifest.original(program).to_bytes();
        let length = original.len().min(capacity as u32 as usize);
        return access::write_bytes(into, &original[..length]).map(|()| length as u64);
    }
    marshal::call(thread, number, arguments, signature)
}

/// A program that has a launcher is run through it. Any other runs unhardened.
pub fn execute(thread: &mut Thread, number: u32, mut arguments: Arguments) -> Result {
    let position = usize::from(number != __NR_execve);
    let mut bounce = Bounce::of(thread);
    let mut path = bounce.copy_in_string(arguments[position])?;
    let is_findable = position == 0
        || arguments[0] as i32 == AT_FDCWD
        || text(&mut path).to_bytes().starts_with(b"/");
    let exists = is_findable && linux::identity_of(text(&mut path)).is_ok();
    let module = exists.then(|| module_for(text(&mut path))).flatten();
    let launcher = module.and_then(|module| settings().manifest.path(module, Kind::Launcher));
    arguments[position] =
        launcher.as_ref().map_or(path.address, |launcher| launcher.as_c_str().as_ptr() as u64);
    for list in &mut arguments[position + 1..=position + 2] {
        *list = copy_in_strings(&mut bounce, *list)?;
    }
    // SAFETY: the kernel only reads the copies.
    unsafe { interruptible_call(number, &arguments) }
}

/// Copies a null-terminated array of strings.
fn copy_in_strings(bounce: &mut Bounce, list: u64) -> Result {
    if list == 0 {
        return Ok(0);
    }
    let mut count = 0;
    while access::read::<u64>(list.wrapping_add(8 * count))? != 0 {
        count = Some(count + 1).filter(|count| *count < MOST_STRINGS).ok_or(Errno(E2BIG))?;
    }
    let mut pointers = bounce.copy_in(list, 8 * (count + 1))?;
    for pointer in pointers.bytes().as_chunks_mut().0 {
        *pointer = bounce
            .copy_in_string(declassified(u64::from_le_bytes(*pointer)))?
            .address
            .to_le_bytes();
    }
    Ok(pointers.address)
}
