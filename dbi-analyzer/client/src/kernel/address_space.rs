//! Calls that map, move or discard memory.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cfx_abi::layout::PAGE;
use linux_raw_sys::general::{
    __NR_brk, __NR_madvise, __NR_mmap, __NR_mprotect, __NR_mremap, __NR_munmap, __NR_pkey_mprotect,
    MADV_DONTNEED, MADV_REMOVE, MAP_ANONYMOUS, PROT_EXEC,
};

use super::{SystemCall, sources};
use crate::code::mappings;
use crate::memory::shadow;
use crate::platform::linux;

static BREAK: AtomicU64 = AtomicU64::new(0);

/// For a call that succeeded.
pub fn account(call: &SystemCall, result: u64) {
    let [address, len, third, flags, descriptor, offset] = call.arguments;
    let len = whole_pages(len);
    if matches!(call.number, __NR_mmap | __NR_mprotect | __NR_pkey_mprotect)
        && third & u64::from(PROT_EXEC) != 0
    {
        mappings::invalidate();
    }
    match call.number {
        __NR_mmap => {
            shadow::fill(result, len, false);
            if flags & u64::from(MAP_ANONYMOUS) == 0 {
                map_file(result, len, descriptor as u32, offset);
            }
        }
        __NR_munmap => shadow::fill(address, len, false),
        __NR_madvise if matches!(third as u32, MADV_DONTNEED | MADV_REMOVE) => {
            shadow::fill(address, len, false);
        }
        __NR_mremap => remap(address, len, result, whole_pages(third)),
        __NR_brk => {
            let end = whole_pages(result);
            shadow::fill(end, BREAK.swap(end, Relaxed).saturating_sub(end), false);
        }
        _ => {}
    }
}

fn whole_pages(len: u64) -> u64 {
    len.saturating_add(PAGE - 1) & !(PAGE - 1)
}

fn map_file(address: u64, len: u64, descriptor: u32, offset: u64) {
    let size = linux::descriptor_status(descriptor).map_or(0, |status| status.st_size as u64);
    let len = len.min(size.saturating_sub(offset));
    if sources::yields_secrets(descriptor, len) {
        shadow::fill(address, len, true);
    }
}

fn remap(from: u64, old_len: u64, to: u64, new_len: u64) {
    let mut secrets = Vec::new();
    shadow::for_each_secret(from, old_len.min(new_len), |line, bytes| secrets.push((line, bytes)));
    shadow::fill(from, old_len, false);
    shadow::fill(to, new_len, false);
    for (line, bytes) in secrets {
        shadow::write(line - from + to, 64, bytes);
    }
}
