//! `/proc/PID/mem`, through which the kernel reaches a hardened process's data without its masks.

use cfx_abi::layout::{ARENA, PAGE, SHADOW_BASE};
use linux_raw_sys::errno::EIO;
use linux_raw_sys::general::SEEK_CUR;

use crate::linux::{Errno, Result};
use crate::memory::bulk;
use crate::process::PROCESS;
use crate::syscalls::Buffer;
use crate::thread::Thread;

fn position_of(number: u32) -> Result {
    // SAFETY: touches no memory.
    unsafe { syscall!(__NR_lseek, number, 0, SEEK_CUR) }
}

/// Calls `visit` with each stretch of masks that is not all zeros, and its offset. A process that is not
/// hardened has none.
fn for_each_masked(
    number: u32,
    start: u64,
    length: u64,
    mut visit: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let mut masks = [0; PAGE as usize];
    let length = length.min(ARENA.end.saturating_sub(start));
    for offset in (0..length).step_by(masks.len()) {
        let (size, at) = (PAGE.min(length - offset), start + offset + SHADOW_BASE);
        // SAFETY: the kernel writes only within `masks`.
        let Ok(count @ 1..) =
            (unsafe { syscall!(__NR_pread64, number, masks.as_mut_ptr(), size, at) })
        else {
            break;
        };
        let masks = &masks[..count as usize];
        if masks.iter().any(|mask| *mask != 0) {
            visit(offset, masks)?;
        }
    }
    Ok(())
}

/// Turns what was read into the program's values. Returns whether there were masks.
pub fn unmask(number: u32, position: Option<u64>, mut read: Buffer) -> Result<bool> {
    let start = position
        .map_or_else(|| position_of(number).map(|end| end.wrapping_sub(read.length)), Ok)?;
    // SAFETY: the FS base is set, and no caller holds a reference to the turn.
    unsafe { Thread::current() }.turn.stop_others();
    // Other threads have run since the call, so the data is read again along with its masks.
    // SAFETY: the kernel writes only within the buffer.
    let read_again = || unsafe { syscall!(__NR_pread64, number, read.address, read.length, start) };
    if ARENA.contains(&start) && read_again() != Ok(read.length) {
        return Err(Errno(EIO));
    }
    let mut has_masks = false;
    for_each_masked(number, start, read.length, |offset, masks| {
        has_masks = true;
        bulk::xor(&mut read.bytes()[offset as usize..], masks);
        Ok(())
    })?;
    Ok(has_masks)
}

/// The kernel would store a secret without a mask, or a value under one that it does not know.
pub fn check_write(number: u32, position: Option<u64>, length: u64, is_secret: bool) -> Result<()> {
    if is_secret {
        return Err(Errno(EIO));
    }
    // It reaches read-only memory too.
    PROCESS.lock().modules.update_bindings(&ARENA, false);
    for_each_masked(number, position.map_or_else(|| position_of(number), Ok)?, length, |_, _| {
        Err(Errno(EIO))
    })
}
