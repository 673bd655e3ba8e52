//! An `ioctl` that is known only by the size which its request encodes.

use cfx_abi::syscalls::ioctls::encoded_size;
use linux_raw_sys::errno::EFAULT;
use linux_raw_sys::general::__NR_ioctl;

use super::bounce::Bounce;
use crate::gate;
use crate::linux::{Arguments, Errno, Result};
use crate::memory::access;
use crate::signals::{RESTART, interruptible_call};
use crate::thread::Thread;

/// A request that is not known by name. Its encoding can mislead in three ways: the argument may be a
/// plain number, may be longer than stated, or may hold pointers. The last two stop the program.
pub fn call_by_size(thread: &mut Thread, [file, request, argument, ..]: Arguments) -> Result {
    const KERNEL_READS: u64 = 1 << 30;
    let size = encoded_size(request as u32).unwrap_or(0);
    let unsupported = |thread: &Thread, why: &str| -> ! {
        let request = request as u32;
        gate::stop_here(
            thread,
            format_args!("ioctl {request:#x}, which cfx does not support: {why}"),
        )
    };
    if access::readable_length(argument, 1) == 0 {
        // SAFETY: the argument is not an address of the program's, so the kernel touches none.
        return unsafe { interruptible_call(__NR_ioctl, &[file, request, argument, 0, 0, 0]) };
    }
    let mut bounce = Bounce::of(thread);
    let mut copy = bounce.before_a_gap(size);
    access::read_bytes(argument, copy.bytes())?;
    gate::declassify(copy.bytes());
    let mut words = copy.bytes().as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
    if request & KERNEL_READS != 0 && words.any(|word| access::readable_length(word, 1) != 0) {
        unsupported(thread, "its argument holds a pointer");
    }
    // SAFETY: the kernel can reach nothing of the runtime's beyond the copy.
    let result = unsafe { interruptible_call(__NR_ioctl, &[file, request, copy.address, 0, 0, 0]) };
    let written = match result {
        Err(Errno(EFAULT)) => unsupported(thread, "its argument is longer than it states"),
        Err(RESTART) => Ok(()),
        _ => access::write_changes(argument, copy.bytes()),
    };
    copy.wipe();
    written.and(result)
}
