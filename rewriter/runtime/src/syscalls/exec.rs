//! `execve`. A program that has a launcher is run through it, as a script's interpreter too. Any other
//! runs unhardened.

use core::ffi::CStr;

use cfx_abi::manifest::{Kind, MAGIC};
use linux_raw_sys::elf::{ELFMAG, Elf_Ehdr};
use linux_raw_sys::errno::E2BIG;
use linux_raw_sys::general::{__NR_execve, AT_FDCWD, S_IFMT, S_IFREG, X_OK};

use super::bounce::{Bounce, Buffer};
use crate::limits::Widened;
use crate::linux::{self, Arguments, Errno, File, FileIdentity, Plain, Result};
use crate::manifest::Path;
use crate::memory::access;
use crate::message::{Shown, say};
use crate::modules::program_for;
use crate::process::settings;
use crate::signals::interruptible_call;
use crate::sources::handover;
use crate::thread::Thread;

/// More pointers than fit the kernel's limit on arguments and environment.
const MOST_STRINGS: u64 = 1 << 20;

/// How much of a script the kernel reads.
const FIRST_LINE: usize = 256;

pub fn execute(thread: &mut Thread, number: u32, mut arguments: Arguments) -> Result {
    let position = usize::from(number != __NR_execve);
    let (folder, flags) =
        if position == 0 { (AT_FDCWD, 0) } else { (arguments[0] as i32, arguments[4]) };
    let mut bounce = Bounce::of(thread);
    let mut path = bounce.copy_in_path(arguments[position])?;
    arguments[position] = path.address;
    let lists = [arguments[position + 1], arguments[position + 2]];
    let mut words = copy_in_strings(&mut bounce, arguments[position + 1])?;
    let environment = copy_in_strings(&mut bounce, arguments[position + 2])?;
    (arguments[position + 1], arguments[position + 2]) = (words.address, environment.address);

    let name = path.text();
    let status = linux::status_at(folder, name, flags as u32).ok();
    let status = status.filter(|status| status.st_mode & S_IFMT == S_IFREG);
    let mut launcher = status.as_ref().and_then(|status| launcher_for(status.into()));
    let is_named = folder == AT_FDCWD || name.to_bytes().starts_with(b"/");
    let can_run = status.is_some() && (!is_named || is_executable(name).is_ok());
    let file = (can_run && is_named && launcher.is_none()).then(|| File::open(name).ok()).flatten();
    if let Some(file) = &file
        && let Some([mut interpreter, option]) = interpreter_of(file, &mut bounce)?
        && let Some(found) = linux::identity_of(interpreter.text()).ok().and_then(launcher_for)
    {
        let front = [interpreter.address, option.address, arguments[position]];
        let front = front.map(u64::to_le_bytes);
        let option = if option.length == 0 { &[][..] } else { &front[1] };
        let rest = words.bytes().get(8..).filter(|rest| !rest.is_empty()).unwrap_or(&[0; 8]);
        words = bounce.joining(&[&front[0], option, &front[2], rest])?;
        launcher = Some(found);
    }
    if let Some(launcher) = &launcher {
        drop(file);
        let environment = handover::append(&mut bounce, environment, lists)?;
        let path = launcher.as_c_str().as_ptr() as u64;
        let arguments = [path, words.address, environment.address, 0, 0, 0];
        // SAFETY: the kernel only reads the copies.
        return unsafe { interruptible_call(__NR_execve, &arguments) };
    }
    let starts_launcher = file.as_ref().is_some_and(is_launcher);
    drop(file);
    if starts_launcher {
        arguments[position + 2] = handover::append(&mut bounce, environment, lists)?.address;
    }
    let limits = Widened::find().filter(|_| can_run && !starts_launcher);
    // SAFETY: the kernel only reads the copies.
    let execute = || unsafe { interruptible_call(number, &arguments) };
    limits.map_or_else(execute, |limits| limits.narrowed_for(execute))
}

/// After `chroot` or a change of user the launcher may be out of reach, and the program must still run.
fn launcher_for(program: FileIdentity) -> Option<Path> {
    let (manifest, module) = (&settings().manifest, program_for(program)?);
    let launcher = manifest.path(module, Kind::Launcher)?;
    let reached = is_executable(launcher.as_c_str()).inspect_err(|error| {
        let (program, launcher) = (Shown(manifest.original(module)), Shown(launcher.as_c_str()));
        say(format_args!("{program} runs unhardened, since {launcher} is out of reach: {error}"));
    });
    reached.ok().map(|_| launcher)
}

fn is_executable(path: &CStr) -> Result {
    // SAFETY: the kernel only reads the path.
    unsafe { syscall!(__NR_access, path.as_ptr(), X_OK) }
}

fn is_launcher(file: &File) -> bool {
    let header = linux::read_at::<Elf_Ehdr>(file.0, 0).ok().filter(|it| it.e_ident[..4] == ELFMAG);
    let last = header.and_then(|header| file.segments(&header).last());
    last.is_some_and(|segment| {
        let end = segment.p_offset.wrapping_add(segment.p_filesz) as u64;
        linux::read_at(file.0, end.wrapping_sub(8)) == Ok(MAGIC)
    })
}

/// The interpreter on a script's first line, and its one option or a null buffer.
fn interpreter_of(script: &File, bounce: &mut Bounce) -> Result<Option<[Buffer; 2]>> {
    let mut start = <[u8; FIRST_LINE]>::zeroed();
    // SAFETY: the kernel writes only within `start`.
    let _ = unsafe { syscall!(__NR_pread64, script.0, &raw mut start, FIRST_LINE - 1, 0) };
    let line = start.split(|byte| matches!(byte, b'\n' | 0)).next().unwrap_or_default();
    let Some(line) = line.strip_prefix(b"#!").map(without_blanks) else { return Ok(None) };
    let (name, option) = line.split_at(line.iter().position(is_blank).unwrap_or(line.len()));
    let mut string = |text: &[u8]| match text {
        [] => Ok(Buffer::NULL),
        _ => bounce.joining(&[text, &[0]]),
    };
    Ok(Some([string(name)?, string(without_blanks(option))?]))
}

fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn without_blanks(text: &[u8]) -> &[u8] {
    let end = text.iter().rposition(|byte| !is_blank(byte)).map_or(0, |last| last + 1);
    &text[text.iter().position(|byte| !is_blank(byte)).unwrap_or(end)..end]
}

/// Copies a null-terminated array of strings.
fn copy_in_strings(bounce: &mut Bounce, list: u64) -> Result<Buffer> {
    if list == 0 {
        return Ok(Buffer::NULL);
    }
    let mut count = 0;
    while access::read::<u64>(list.wrapping_add(8 * count))? != 0 {
        count = Some(count + 1).filter(|count| *count < MOST_STRINGS).ok_or(Errno(E2BIG))?;
    }
    let mut pointers = bounce.zeroed(8 * (count + 1))?;
    for offset in (0..8 * count).step_by(8) {
        pointers.put(offset as usize, bounce.copy_in_string(access::read(list + offset)?)?.address);
    }
    Ok(pointers)
}
