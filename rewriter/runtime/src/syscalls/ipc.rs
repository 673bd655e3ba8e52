//! System V shared memory and semaphores, whose sizes only the kernel knows.

use cfx_abi::syscalls::{IPC_STAT, Signature};
use linux_raw_sys::general::{__NR_shmctl, __NR_shmget};

use super::marshal;
use crate::linux::{Arguments, Plain, Result};
use crate::memory::lock_alone;
use crate::memory::shared_objects::{self, Masks};
use crate::thread::Thread;

const IPC_RMID: u32 = 0;
const CREATES_ANEW: u32 = 0o3000;
const SHM_DEST: u32 = 0o1000;

/// Marks an [object](shared_objects). This bit of the mode grants nothing without the right to read.
const MARK: u32 = 0o001;

/// `shmid64_ds`
#[repr(C)]
struct Segment {
    key_and_owner: [u32; 3],
    creator: u32,
    creators_group: u32,
    mode: u32,
    rest_of_permissions: [u64; 3],
    size: u64,
    times: [u64; 3],
    creating_process: u32,
    rest: [u32; 7],
}

plain!(Segment);

impl Segment {
    fn of(number: u64) -> Result<Self> {
        let mut status = Self::zeroed();
        // SAFETY: the kernel writes only `status`.
        unsafe { syscall!(__NR_shmctl, number, IPC_STAT, &raw mut status) }.map(|_| status)
    }

    /// What names its masks, if it has the mark.
    fn key(&self, number: u64) -> Option<u64> {
        (self.mode & MARK != 0)
            .then(|| u64::from(self.creating_process) << 32 | u64::from(number as u32))
    }
}

pub fn semaphore_count(set: u64) -> Result {
    const SEM_NSEMS: usize = 10;
    let mut status = [0_u64; 13];
    // SAFETY: the kernel writes only `status`, which has the size of `semid64_ds`.
    unsafe { syscall!(__NR_semctl, set, 0, IPC_STAT, &raw mut status) }?;
    Ok(status[SEM_NSEMS])
}

/// `shmget`
pub fn find_segment(thread: &mut Thread, mut arguments: Arguments, signature: Signature) -> Result {
    let makes_object =
        arguments[2] as u32 & CREATES_ANEW == CREATES_ANEW && shared_objects::are_wanted();
    arguments[2] |= u64::from(if makes_object { MARK } else { 0 });
    let number = marshal::call(thread, __NR_shmget, arguments, signature)?;
    if makes_object && let Some(key) = Segment::of(number).ok().and_then(|it| it.key(number)) {
        // An earlier segment's masks may have outlasted it.
        shared_objects::remove_masks(key);
        shared_objects::create_masks(key);
    }
    Ok(number)
}

/// `shmctl`
pub fn control_segment(thread: &mut Thread, arguments: Arguments, signature: Signature) -> Result {
    let [number, command, ..] = arguments;
    let removed =
        (command as u32 == IPC_RMID).then(|| Segment::of(number).ok()?.key(number)).flatten();
    marshal::call(thread, __NR_shmctl, arguments, signature)
        .inspect(|_| removed.into_iter().for_each(shared_objects::remove_masks))
}

/// `shmat`
pub fn attach(thread: &mut Thread, number: u64, address: u64, flags: u32) -> Result {
    let segment = Segment::of(number)?;
    // A program that asks for every permission sets the mark by itself, and other such bits with it.
    let has_name = segment.mode & SHM_DEST == 0 || segment.mode & 0o111 != MARK;
    let masks = segment
        .key(number)
        .and_then(|key| Masks::of_object(key, segment.creator, segment.size, has_name));
    if let Some(masks) = &masks {
        masks.prepare(thread.turn.family_number()?)?;
    }
    let masks = masks.as_ref().map(|masks| masks.file.0);
    lock_alone(&mut thread.turn).attach_segment(number, address, segment.size, flags, masks)
}
