//! Follows a process through `execve`, with the secrets in its arguments and environment.

use alloc::ffi::CString;
use alloc::vec::Vec;
use core::iter::successors;

use cfx_journal::Entry;
use cfx_journal::records::{Exec, SecretArguments};
use linux_raw_sys::auxvec::{AT_IGNORE, AT_SYSINFO_EHDR};
use linux_raw_sys::general::{__NR_execve, __NR_execveat, AT_EMPTY_PATH, AT_FDCWD};

use super::{Decision, SystemCall};
use crate::memory::shadow;
use crate::platform::{linux, read_bytes, read_u64};
use crate::process::{give_up, process};

/// The place of the first stack pointer in `/proc/self/stat`, counted from the field after the name.
const START_OF_STACK_FIELD: usize = 25;

/// DynamoRIO follows `execve`, by running its own library in place of the program, and does not know
/// `execveat`. So each is turned into the other where that is what it takes.
pub fn prepare(call: &mut SystemCall) -> Decision {
    let ([folder, name, arguments, environment, flags, _], path) = match call.arguments {
        [name, arguments, environment, ..] if call.number == __NR_execve => {
            ([AT_FDCWD as u64, name, arguments, environment, 0, 0], string_at(name))
        }
        given => (given, whole_path(given[0] as i32, string_at(given[1]), given[4] as u32)),
    };
    call.exec = Some(depart(&path, arguments, environment));
    let path = CString::new(path).unwrap_or_default();
    // A `chroot` can hide what DynamoRIO needs. It would also run a file that the kernel refuses.
    let can_follow = [process().client_path, c"/proc/self/maps"]
        .map(linux::path_status)
        .iter()
        .all(Option::is_some)
        && linux::may_execute(&path);
    if !can_follow {
        return Decision::Replace(__NR_execveat, [folder, name, arguments, environment, flags, 0]);
    }
    if call.number == __NR_execve {
        return Decision::Make;
    }
    let mut bytes = path.into_bytes_with_nul();
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    call.buffer = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    Decision::Replace(__NR_execve, [call.buffer.as_ptr() as u64, arguments, environment, 0, 0, 0])
}

/// The file that `execveat` is asked for. One that has lost its name gets a path that leads nowhere.
fn whole_path(folder: i32, name: Vec<u8>, flags: u32) -> Vec<u8> {
    if name.starts_with(b"/") || folder == AT_FDCWD {
        return name;
    }
    match linux::descriptor_path(folder as u32) {
        Some(file) if name.is_empty() && flags & AT_EMPTY_PATH != 0 => file,
        Some(folder) if !name.is_empty() => [folder, name].join(&b'/'),
        _ => Vec::new(),
    }
}

/// Notes that the process is about to run another program.
fn depart(path: &[u8], arguments: u64, environment: u64) -> &'static Exec {
    let process = process();
    let exec = process.append::<Exec>(path);
    exec.awaited_pid.set(linux::pid());
    if process.may_hold_secrets() {
        let mut parts = Vec::new();
        for (number, string) in numbered_strings(arguments, environment) {
            let len = string_at(string).len() as u64;
            for offset in (0..len).step_by(64) {
                let taint = shadow::read(string + offset, (len - offset).min(64) as u32);
                if taint != 0 {
                    parts.extend([number, offset, taint].into_iter().flat_map(u64::to_le_bytes));
                }
            }
        }
        exec.secret_arguments.set(process.append::<SecretArguments>(&parts).id);
    }
    let newest = &process.journal.header.last_exec;
    loop {
        exec.previous.set(newest.get());
        if newest.replace(exec.previous.get(), exec.id) {
            return exec.fields;
        }
    }
}

/// At the start of a program. Returns whether an analysed process started it with `execve`.
pub fn arrive() -> bool {
    let [arguments, environment] = first_lists();
    if !process().is_hardened {
        hide_vdso(after(environment));
    }
    let (journal, pid) = (process().journal, linux::pid());
    let newest = journal.get::<Exec>(journal.header.last_exec.get());
    let mut execs = successors(newest, |exec| journal.get(exec.previous.get()));
    let Some(exec) = execs.find(|exec| exec.awaited_pid.get() == pid) else { return false };
    exec.awaited_pid.set(0);
    if let Some(parts) = journal.get(exec.secret_arguments.get()) {
        taint_strings(&parts, &numbered_strings(arguments, environment));
    }
    true
}

/// The arguments and the environment that the program started with.
fn first_lists() -> [u64; 2] {
    let Some(stack) = start_of_stack() else { give_up("cannot read /proc/self/stat") };
    [stack + 8, after(stack + 8)]
}

fn after(list: u64) -> u64 {
    list + 8 * (pointers(list).count() as u64 + 1)
}

/// The address of each `NAME=value`, before the program has run.
pub fn first_environment() -> impl Iterator<Item = u64> {
    pointers(first_lists()[1])
}

fn taint_strings(parts: &Entry<SecretArguments>, strings: &[(u64, u64)]) {
    for &[number, offset, taint] in parts.tail_words().collect::<Vec<_>>().as_chunks().0 {
        if let Some((_, string)) = strings.iter().find(|string| string.0 == number) {
            process().meet_secret();
            shadow::write(string + offset, u64::BITS - taint.leading_zeros(), taint);
        }
    }
}

/// The address of each string, with a number that `execve` keeps: an interpreter adds arguments at the
/// front, so these count down from the back, and DynamoRIO adds variables at the back.
fn numbered_strings(arguments: u64, environment: u64) -> Vec<(u64, u64)> {
    let count = pointers(arguments).count() as i64;
    let arguments = (-count..0).map(|number| number as u64).zip(pointers(arguments));
    arguments.chain((0..).zip(pointers(environment))).collect()
}

/// A hardened program is not shown the vDSO, so the analysis must profile the paths that do without.
fn hide_vdso(auxiliary_vector: u64) {
    let keys = (auxiliary_vector..).step_by(16).map_while(|at| Some((at, read_u64(at)?)));
    for (address, key) in keys.take_while(|&(_, key)| key != 0) {
        if key == AT_SYSINFO_EHDR.into() {
            // SAFETY: this is the program's own stack, and the program has not started.
            unsafe { (address as *mut u64).write(AT_IGNORE.into()) };
        }
    }
}

fn start_of_stack() -> Option<u64> {
    let status = linux::read_proc(c"self/stat")?;
    let after_name = status.rsplit(|&byte| byte == b')').next()?;
    core::str::from_utf8(after_name)
        .ok()?
        .split_whitespace()
        .nth(START_OF_STACK_FIELD)?
        .parse()
        .ok()
}

/// A list that ends with a null pointer.
fn pointers(list: u64) -> impl Iterator<Item = u64> {
    (list..u64::MAX).step_by(8).map_while(|at| read_u64(at).filter(|&pointer| pointer != 0))
}

pub fn string_at(address: u64) -> Vec<u8> {
    let byte_at = |address| {
        let mut byte = [0];
        (read_bytes(address, &mut byte) && byte != [0]).then_some(byte[0])
    };
    (address..u64::MAX).map_while(byte_at).collect()
}
