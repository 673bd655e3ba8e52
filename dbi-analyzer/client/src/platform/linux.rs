//! The client's own system calls, which DynamoRIO and the program do not see.

use alloc::ffi::CString;
use alloc::format;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicU32;
use core::time::Duration;

use cfx_abi::syscalls::IPC_STAT;
use cfx_abi::tick;
use dynamorio_sys as dr;
use linux_raw_sys::general::{
    __NR_access, __NR_close, __NR_fstat, __NR_futex, __NR_getpid, __NR_getsockname, __NR_gettid,
    __NR_madvise, __NR_openat, __NR_read, __NR_readlinkat, __NR_sched_yield, __NR_semctl,
    __NR_stat, __NR_statx, AT_EMPTY_PATH, FUTEX_PRIVATE_FLAG, FUTEX_WAIT, FUTEX_WAKE,
    MADV_DONTNEED, MADV_HUGEPAGE, MADV_RANDOM, O_CLOEXEC, O_DIRECTORY, O_PATH, STATX_BTIME, stat,
    statx,
};
use spin::Once;

/// Stays open, among DynamoRIO's protected descriptors, so that a `chroot` does not take it away.
static PROC: Once<dr::file_t> = Once::new();

/// The sixth argument of every call from here, by which a seccomp filter is made to let it pass.
pub const OWN_CALL_MARK: u32 = u32::from_le_bytes(*b"cfxA");

/// # Safety
/// The call must touch no memory but what the arguments validly point to.
unsafe fn call<const N: usize>(number: u32, given: [u64; N]) -> Option<u64> {
    let arguments: [u64; 5] = core::array::from_fn(|at| given.get(at).copied().unwrap_or(0));
    let result: i64;
    // SAFETY: the kernel changes only these registers, and the caller vouches for memory.
    unsafe {
        core::arch::asm!(
            "syscall",
            inlateout("rax") i64::from(number) => result,
            in("rdi") arguments[0],
            in("rsi") arguments[1],
            in("rdx") arguments[2],
            in("r10") arguments[3],
            in("r8") arguments[4],
            in("r9") u64::from(OWN_CALL_MARK),
            lateout("rcx") _,
            lateout("r11") _,
            options(nostack),
        );
    }
    result.try_into().ok()
}

/// Unlike DynamoRIO's idea of it, this is right in the child of a `vfork` too.
pub fn pid() -> u64 {
    // SAFETY: the call touches no memory.
    unsafe { call(__NR_getpid, []).unwrap_or(0) }
}

pub fn thread_id() -> u64 {
    // SAFETY: the call touches no memory.
    unsafe { call(__NR_gettid, []).unwrap_or(0) }
}

pub fn is_running(thread: u64) -> bool {
    let name = CString::new(format!("{thread}/stat")).unwrap_or_default();
    let status = read_proc(&name).unwrap_or_default();
    let after_name = status.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    !matches!(after_name, [] | [b' ', b'Z' | b'X', ..])
}

/// Makes a page a mapping of its own, by advice that changes nothing else.
pub fn split_off_page(page: u64) {
    // SAFETY: the advice only concerns reading ahead.
    unsafe { call(__NR_madvise, [page, 1, MADV_RANDOM.into()]) };
}

/// Asks for huge pages, which spare a table that is used at random most of its misses in the TLB.
pub fn prefer_huge_pages<T>(table: &[T]) {
    // SAFETY: the advice changes no contents.
    unsafe {
        call(__NR_madvise, [table.as_ptr() as u64, size_of_val(table) as u64, MADV_HUGEPAGE.into()])
    };
}

/// Fills whole pages of private, anonymous memory with zeros, and frees them.
///
/// # Safety
/// Zeros must be valid there, and nothing may count on the contents.
pub unsafe fn discard<T>(table: &[T]) {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        call(__NR_madvise, [table.as_ptr() as u64, size_of_val(table) as u64, MADV_DONTNEED.into()])
    };
}

pub fn may_execute(path: &CStr) -> bool {
    const X_OK: u64 = 1;
    // SAFETY: the call only reads the path.
    unsafe { call(__NR_access, [path.as_ptr() as u64, X_OK]).is_some() }
}

/// The path that a descriptor was opened by.
pub fn descriptor_path(descriptor: u32) -> Option<Vec<u8>> {
    let name = CString::new(format!("thread-self/fd/{descriptor}")).ok()?;
    let mut path = alloc::vec![0; 4096];
    let arguments = [proc(), name.as_ptr() as u64, path.as_mut_ptr() as u64, path.len() as u64];
    // SAFETY: `name` is a C string, and the kernel fills at most `path`.
    path.truncate(unsafe { call(__NR_readlinkat, arguments)? } as usize);
    Some(path)
}

/// The path without links, and with a final slash, of the folder that `path` leads to from `start`.
pub fn folder_path(start: u64, path: &CStr) -> Option<Vec<u8>> {
    let flags = O_PATH | O_DIRECTORY | O_CLOEXEC;
    // SAFETY: the call only reads the path.
    let folder = unsafe { call(__NR_openat, [start, path.as_ptr() as u64, flags.into()])? };
    let found = descriptor_path(folder as u32);
    // SAFETY: the descriptor is our own.
    unsafe { call(__NR_close, [folder]) };
    found.map(|found| [found.strip_suffix(b"/").unwrap_or(&found), b"/"].concat())
}

/// When a file was made, in nanoseconds. Zero where its file system does not say.
pub fn birth(descriptor: u32) -> u64 {
    let mut status = MaybeUninit::<statx>::zeroed();
    let [flags, wanted] = [AT_EMPTY_PATH, STATX_BTIME].map(u64::from);
    // SAFETY: the call reads an empty path and fills one `statx`, which is plain integers.
    let time = unsafe {
        let to = status.as_mut_ptr() as u64;
        call(__NR_statx, [descriptor.into(), c"".as_ptr() as u64, flags, wanted, to]);
        status.assume_init().stx_btime
    };
    (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec.into())
}

pub fn semaphore_count(set: u64) -> Option<u64> {
    /// In a `semid64_ds`.
    const COUNT_WORD: usize = 10;
    let mut status = [0_u64; 13];
    // SAFETY: the call fills one `semid64_ds`, which is as long as `status`.
    unsafe { call(__NR_semctl, [set, 0, IPC_STAT.into(), status.as_mut_ptr() as u64])? };
    Some(status[COUNT_WORD])
}

/// Unless the word has changed.
pub fn sleep(word: &AtomicU32, expected: u32, longest: Duration) {
    let time = [longest.as_secs(), longest.subsec_nanos().into()];
    let (word, wait) = (word.as_ptr() as u64, (FUTEX_WAIT | FUTEX_PRIVATE_FLAG).into());
    // SAFETY: the call only reads the word and the time.
    unsafe { call(__NR_futex, [word, wait, expected.into(), time.as_ptr() as u64]) };
}

pub fn wake(word: &AtomicU32) {
    let wake = (FUTEX_WAKE | FUTEX_PRIVATE_FLAG).into();
    // SAFETY: the call touches no memory.
    unsafe { call(__NR_futex, [word.as_ptr() as u64, wake, i32::MAX as u64]) };
}

pub fn send_own_tick() {
    let arguments = [pid(), thread_id(), tick::TICK.into(), tick::INFO.as_ptr() as u64];
    // SAFETY: the kernel only reads the `siginfo`.
    unsafe { call(linux_raw_sys::general::__NR_rt_tgsigqueueinfo, arguments) };
}

pub fn yield_processor() {
    // SAFETY: the call touches no memory.
    unsafe { call(__NR_sched_yield, []) };
}

pub fn descriptor_status(descriptor: u32) -> Option<stat> {
    status(__NR_fstat, descriptor.into())
}

pub fn path_status(path: &CStr) -> Option<stat> {
    status(__NR_stat, path.as_ptr() as u64)
}

fn status(number: u32, subject: u64) -> Option<stat> {
    let mut status = MaybeUninit::<stat>::zeroed();
    // SAFETY: both calls only read `subject` and fill one `stat`, which is plain integers.
    unsafe { call(number, [subject, status.as_mut_ptr() as u64]).map(|_| status.assume_init()) }
}

/// A socket's own `sockaddr`.
pub fn local_address(socket: u32) -> Option<Vec<u8>> {
    let (mut address, mut len) = ([0; 128], 128u32);
    let arguments = [socket.into(), address.as_mut_ptr() as u64, &raw mut len as u64];
    // SAFETY: the kernel writes at most `len` bytes, and `len` itself.
    unsafe { call(__NR_getsockname, arguments)? };
    Some(address.get(..len as usize)?.into())
}

/// Every open descriptor is below this.
pub fn descriptor_table_size() -> Option<u32> {
    let status = read_proc(c"thread-self/status")?;
    let size =
        status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"FDSize:"))?;
    core::str::from_utf8(size.trim_ascii()).ok()?.parse().ok()
}

/// The first call must come before the program runs.
fn proc() -> u64 {
    // SAFETY: the path is a C string.
    *PROC.call_once(|| unsafe { dr::dr_open_file(c"/proc".as_ptr(), dr::DR_FILE_READ) }) as u64
}

/// The contents of a file below `/proc`.
pub fn read_proc(name: &CStr) -> Option<Vec<u8>> {
    let mut contents = Vec::new();
    let mut chunk = [0; 2048];
    // SAFETY: `name` is a C string, a read fills at most `chunk`, and the descriptor is our own.
    unsafe {
        let file = call(__NR_openat, [proc(), name.as_ptr() as u64, O_CLOEXEC.into()])?;
        while let Some(len @ 1..) =
            call(__NR_read, [file, chunk.as_mut_ptr() as u64, chunk.len() as u64])
        {
            contents.extend(&chunk[..len as usize]);
        }
        call(__NR_close, [file]);
    }
    Some(contents)
}
