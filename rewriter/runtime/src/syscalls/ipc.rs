//! System V shared memory and semaphores, whose sizes only the kernel knows.

use cfx_abi::syscalls::IPC_STAT;

use crate::linux::Result;
use crate::process::PROCESS;

pub fn semaphore_count(set: u64) -> Result {
    const SEM_NSEMS: usize = 10;
    let mut status = [0_u64; 13];
    // SAFETY: the kernel writes only `status`, which has the size of `semid64_ds`.
    unsafe { syscall!(__NR_semctl, set, 0, IPC_STAT, &raw mut status) }?;
    Ok(status[SEM_NSEMS])
}

/// `shmat`
pub fn attach(segment: u64, address: u64, flags: u32) -> Result {
    const SHM_SEGSZ: usize = 6;
    let mut status = [0_u64; 14];
    // SAFETY: the kernel writes only `status`, which has the size of `shmid64_ds`.
    unsafe { syscall!(__NR_shmctl, segment, IPC_STAT, &raw mut status) }?;
    PROCESS.lock().attach_segment(segment, address, status[SHM_SEGSZ], flags)
}
