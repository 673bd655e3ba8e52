//! Calls that map, move or discard memory.
//!
//! Taint leaves a range before the call that unmaps it: afterwards the range may be another thread's.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cfx_abi::layout::PAGE;
use linux_raw_sys::general::{
    __NR_brk, __NR_madvise, __NR_mmap, __NR_mprotect, __NR_mremap, __NR_munmap, __NR_pkey_mprotect,
    __NR_shmat, __NR_shmdt, MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_REMOVE, MAP_ANONYMOUS,
    MAP_SHARED, PROT_EXEC, PROT_WRITE,
};

use super::{SystemCall, sources};
use crate::code::mappings;
use crate::memory::pages::Page;
use crate::memory::{pointers, shadow};
use crate::platform::{linux, maps, read_u32};
use crate::process::process;

/// How much of one mapping shares its taint.
const MOST_SHARED_BYTES: u64 = 4 << 30;

/// How far a read-only mapping does beyond the end of its file. Databases reserve far more than they use.
const MOST_GROWTH: u64 = 256 << 20;

static BREAK: AtomicU64 = AtomicU64::new(0);

/// The taint of a range that `mremap` is moving, by offset.
pub type Moving = Vec<(u64, &'static Page)>;

pub fn prepare(call: &mut SystemCall) {
    let [address, len, ..] = call.arguments;
    match call.number {
        _ if !address.is_multiple_of(PAGE) => {}
        __NR_munmap => shadow::release(address, len),
        __NR_mremap => {
            shadow::detach(address, len, |at, page| call.moving.push((at - address, page)))
        }
        _ => {}
    }
}

pub fn account(call: &mut SystemCall, result: Option<u64>) {
    let [address, len, third, flags, descriptor, offset] = call.arguments;
    match (call.number, result) {
        (__NR_mmap, Some(start)) => {
            shadow::release(start, len);
            if flags as u32 & MAP_SHARED != 0 {
                let only_reads =
                    flags as u32 & MAP_ANONYMOUS == 0 && third as u32 & PROT_WRITE == 0;
                let file =
                    only_reads.then(|| linux::descriptor_status(descriptor as u32)).flatten();
                let rest = file.map(|it| (it.st_size as u64).saturating_sub(offset));
                share(start, rest.map_or(len, |rest| len.min(rest + MOST_GROWTH)));
            }
            if flags as u32 & MAP_ANONYMOUS == 0 {
                map_file(start, len, descriptor as u32, offset);
                if offset == 0 && process().is_hardened {
                    set_header_apart(start);
                }
            }
        }
        (__NR_shmat, Some(start)) => share(start, u64::MAX),
        (__NR_mremap, Some(start)) => {
            let moving = core::mem::take(&mut call.moving);
            let is_shared = len == 0 || moving.iter().any(|(_, page)| shadow::is_shared(page));
            shadow::release(start, third);
            for (offset, page) in moving {
                match offset < third {
                    true => shadow::attach(start + offset, page),
                    false => shadow::discard(page),
                }
            }
            if is_shared {
                share(start, third);
            }
        }
        (__NR_mremap, None) => {
            call.moving.drain(..).for_each(|(offset, page)| shadow::attach(address + offset, page));
        }
        (__NR_madvise, Some(_)) => {
            return match third as u32 {
                MADV_DONTNEED | MADV_DONTNEED_LOCKED => shadow::release_private(address, len),
                MADV_REMOVE => shadow::fill(address, whole_pages(len), false),
                _ => {}
            };
        }
        (__NR_brk, Some(end)) => {
            let (new, old) = (whole_pages(end), BREAK.swap(whole_pages(end), Relaxed));
            shadow::release(new, old.saturating_sub(new));
        }
        (__NR_munmap | __NR_shmdt | __NR_mprotect | __NR_pkey_mprotect, Some(_)) => {}
        _ => return,
    }
    pointers::invalidate();
    if matches!(call.number, __NR_mmap | __NR_mprotect | __NR_pkey_mprotect)
        && third & u64::from(PROT_EXEC) != 0
    {
        mappings::invalidate();
    }
}

fn whole_pages(len: u64) -> u64 {
    len.saturating_add(PAGE - 1) & !(PAGE - 1)
}

/// Gives the shared mapping at `start` the taint that every process has for it.
fn share(start: u64, len: u64) {
    let process = process();
    let mut is_complete = false;
    maps::for_each(|mapping| {
        if !mapping.is_shared || !mapping.addresses.contains(&start) {
            return;
        }
        let len = len.min(mapping.addresses.end - start);
        let first = mapping.offset + (start - mapping.addresses.start);
        is_complete = len <= MOST_SHARED_BYTES;
        shadow::release(start, len);
        for offset in (0..len.min(MOST_SHARED_BYTES)).step_by(PAGE as usize) {
            match process.commons.shared_memory.page(mapping.object, first + offset) {
                Some(page) => shadow::attach(start + offset, page),
                None => is_complete = false,
            }
        }
    });
    if !is_complete {
        process.record.shared_too_much.set(1);
    }
    process.expect_secrets();
}

/// A hardened program may jump into its original code, and the runtime then takes the fault. If that
/// code is in one mapping with an ELF header, DynamoRIO first looks there for the program headers, and
/// crashes because they have moved.
fn set_header_apart(start: u64) {
    if read_u32(start) == Some(u32::from_le_bytes(*b"\x7fELF")) {
        linux::split_off_page(start);
    }
}

fn map_file(address: u64, len: u64, descriptor: u32, offset: u64) {
    let size = linux::descriptor_status(descriptor).map_or(0, |status| status.st_size as u64);
    let len = whole_pages(len).min(size.saturating_sub(offset));
    if sources::yields_secrets(descriptor, len) {
        shadow::fill(address, len, true);
    }
}
