//! Tells [`sources`] what calls do to descriptors.

use linux_raw_sys::general as numbers;

use crate::linux::Arguments;
use crate::memory::{access, shared_objects};
use crate::sources;

/// The descriptors that a call copies from and to inside the kernel.
fn transfer(number: u32, [a, b, c, ..]: Arguments) -> Option<(u64, u64)> {
    match number {
        numbers::__NR_sendfile => Some((b, a)),
        numbers::__NR_tee => Some((a, b)),
        numbers::__NR_splice | numbers::__NR_copy_file_range => Some((a, c)),
        numbers::__NR_ioctl if b as u32 == FICLONE => Some((c, a)),
        _ => None,
    }
}

const FICLONE: u32 = 0x4004_9409;

pub fn before(number: u32, arguments: Arguments) {
    let [a, b, ..] = arguments;
    match number {
        // A socket gets its address from these two.
        numbers::__NR_close | numbers::__NR_bind | numbers::__NR_connect => sources::forget(a, a),
        numbers::__NR_close_range => sources::forget(a, b),
        numbers::__NR_dup2 | numbers::__NR_dup3 if a as u32 != b as u32 => sources::forget(b, b),
        numbers::__NR_unshare if a as u32 & numbers::CLONE_FILES != 0 => {
            sources::stop_caching_descriptors()
        }
        _ => transfer(number, arguments)
            .into_iter()
            .for_each(|(from, to)| sources::note_transfer(from, to)),
    }
}

/// For a call that has succeeded.
pub fn after(number: u32, arguments: Arguments, result: u64) {
    let [a, b, _, d, ..] = arguments;
    match number {
        numbers::__NR_dup | numbers::__NR_dup2 | numbers::__NR_dup3 => sources::copied(a, result),
        numbers::__NR_fcntl if matches!(b as u32, numbers::F_DUPFD | numbers::F_DUPFD_CLOEXEC) => {
            sources::copied(a, result)
        }
        numbers::__NR_ftruncate | numbers::__NR_fallocate if sources::is_marked(a) => {
            shared_objects::follow_size(a)
        }
        numbers::__NR_memfd_create => sources::created(result),
        numbers::__NR_pipe | numbers::__NR_pipe2 => {
            access::read::<[u32; 2]>(a)
                .into_iter()
                .flatten()
                .for_each(|end| sources::created(end.into()));
        }
        numbers::__NR_socketpair => access::read(d).into_iter().for_each(sources::paired),
        // The source may have been given a secret while the call waited.
        _ => transfer(number, arguments)
            .into_iter()
            .for_each(|(from, to)| sources::note_transfer(from, to)),
    }
}
