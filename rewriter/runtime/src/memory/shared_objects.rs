//! Named shared memory that holds masks.
//!
//! A shared file can have none, since other programs read it as it is. But a server whose processes already
//! share masked memory may create more, as PostgreSQL does. Such an *object* is taken to be that family's own. It
//! gets a mark in its mode, and a file for its masks.

use core::ffi::CStr;
use core::fmt::Write;

use linux_raw_sys::errno::{ENOENT, ENOMEM};
use linux_raw_sys::general::{
    AT_FDCWD, F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, O_CLOEXEC, O_CREAT, O_EXCL,
    O_NOFOLLOW, O_RDWR, S_IFREG, S_ISVTX, flock64, statx,
};

use super::has_shared_masks;
use crate::linux::{self, Errno, File, Result};
use crate::message::Line;
use crate::process::PROCESS;
use crate::sources::{inode_key, kind, status_at, status_of};
use crate::syscalls::is_filtered;

const FOLDER: &str = "/dev/shm/";

pub fn is_named_by(path: &CStr) -> bool {
    linux::starts_with(path, FOLDER.as_bytes())
}

/// Whether a file may be an object.
pub fn is_marked(status: &statx) -> bool {
    kind(status) == S_IFREG
        && u32::from(status.stx_mode) & S_ISVTX != 0
        && status.stx_dev_major == 0
}

fn path_of_masks(key: u64) -> Line {
    let mut path = Line::default();
    let _ = write!(path, "{FOLDER}cfx-masks-{key:x}\0");
    path
}

fn open_masks(key: u64, flags: u32) -> Result<File> {
    let (path, flags) = (path_of_masks(key), flags | O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    // SAFETY: the kernel only reads the path.
    unsafe { syscall!(__NR_openat, AT_FDCWD, path.as_ptr(), flags, 0o600) }.map(File)
}

pub fn remove_masks(key: u64) {
    // SAFETY: the kernel only reads the path.
    let _ = unsafe { syscall!(__NR_unlinkat, AT_FDCWD, path_of_masks(key).as_ptr(), 0) };
}

/// Whether what this process creates now may become an object.
pub fn are_wanted() -> bool {
    has_shared_masks() && !is_filtered() && !PROCESS.lock().modules.mask_everything()
}

pub fn create_masks(key: u64) -> bool {
    open_masks(key, O_CREAT | O_EXCL).is_ok()
}

/// Makes an object of a file that was just created. If that fails, it stays an ordinary shared file.
pub fn adopt(descriptor: u64) {
    let Ok(status) = status_of(descriptor as u32) else { return };
    if create_masks(inode_key(&status)) {
        let mode = u32::from(status.stx_mode) & 0o777 | S_ISVTX;
        // SAFETY: touches no memory.
        if unsafe { syscall!(__NR_fchmod, descriptor, mode) }.is_err() {
            remove_masks(inode_key(&status));
        }
    }
}

/// The masks of an object.
pub struct Masks {
    pub file: File,
    object_size: u64,
    /// Zero until the object is first mapped, and then the object's.
    size: u64,
}

impl Masks {
    /// `None` if the descriptor is no object's. Stops the program if its masks are out of reach.
    pub fn of(descriptor: u64) -> Option<Self> {
        let object = status_of(descriptor as u32).ok().filter(is_marked)?;
        Self::of_object(inode_key(&object), object.stx_uid, object.stx_size, object.stx_nlink != 0)
    }

    /// The same for anything that has the mark. The masks of one that has lost its name are gone.
    pub fn of_object(key: u64, owner: u32, object_size: u64, has_name: bool) -> Option<Self> {
        match open_masks(key, 0).and_then(|file| Ok((status_of(file.0 as u32)?, file))) {
            Ok((status, file)) if status.stx_uid == owner => {
                Some(Self { file, object_size, size: status.stx_size })
            }
            Err(Errno(ENOENT)) if has_name => None,
            _ => stop!(
                "stopped: shared memory holds secrets, and its masks in {FOLDER} are out of reach"
            ),
        }
    }

    /// Makes ready for a mapping by the processes that take the turn with this number.
    pub fn prepare(&self, family: u64) -> Result<()> {
        let lock = |command: u32, kind: u32, start: u64, length: u64| {
            let (l_start, l_len) = (start.cast_signed(), length.cast_signed());
            let mut lock = flock64 { l_type: kind as i16, l_whence: 0, l_start, l_len, l_pid: 0 };
            // SAFETY: the kernel writes only `lock`.
            unsafe { syscall!(__NR_fcntl, self.file.0, command, &raw mut lock) }
                .map(|_| lock.l_type)
        };
        // The lock lasts as long as the mapping.
        lock(F_OFD_SETLK, F_RDLCK, family, 1)?;
        for (start, length) in [(0, family), (family + 1, 0)] {
            if lock(F_OFD_GETLK, F_WRLCK, start, length)? != F_UNLCK as i16 {
                stop!("stopped: shared memory holds another program's secrets");
            }
        }
        self.resize()
    }

    fn resize(&self) -> Result<()> {
        // SAFETY: touches no memory. With its pages allocated, a full file system raises no `SIGBUS` later.
        unsafe {
            syscall!(__NR_ftruncate, self.file.0, self.object_size)?;
            if self.object_size > self.size {
                syscall!(__NR_fallocate, self.file.0, 0, 0, self.object_size)
                    .map_err(|_| Errno(ENOMEM))?;
            }
        }
        Ok(())
    }
}

/// After a call that may have changed a file's size.
pub fn follow_size(descriptor: u64) {
    if let Some(masks) = Masks::of(descriptor).filter(|masks| masks.size != 0) {
        super::mapping::mirrored(masks.resize());
    }
}

/// Before the kernel reads or writes a file, which it does without masks.
pub fn refuse_if_mapped(descriptor: u64) {
    if Masks::of(descriptor).is_some_and(|masks| masks.size != 0) {
        stop!(
            "stopped: shared memory in {FOLDER} holds secrets, so it can only be mapped as shared"
        );
    }
}

/// Has `unlink` remove a name, and the masks too if it was an object's last.
pub fn remove(path: &CStr, unlink: impl FnOnce() -> Result) -> Result {
    let Some(object) =
        status_at(AT_FDCWD, path).ok().filter(|it| is_marked(it) && it.stx_nlink == 1)
    else {
        return unlink();
    };
    // One that has never been mapped may live on as an ordinary file.
    let masks = open_masks(inode_key(&object), 0).and_then(|file| status_of(file.0 as u32));
    if masks.is_ok_and(|masks| masks.stx_size == 0) {
        // SAFETY: the kernel only reads the path.
        let _ = unsafe { syscall!(__NR_chmod, path.as_ptr(), u32::from(object.stx_mode) & 0o777) };
    }
    unlink().inspect(|_| remove_masks(inode_key(&object)))
}
