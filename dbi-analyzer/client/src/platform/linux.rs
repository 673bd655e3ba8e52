//! The client's own system calls, which DynamoRIO and the program do not see.

use alloc::vec::Vec;
use core::ffi::CStr;
use core::mem::MaybeUninit;

use dynamorio_sys as dr;
use linux_raw_sys::general::{
    __NR_close, __NR_fstat, __NR_getpid, __NR_getsockname, __NR_openat, __NR_read,
    __NR_sched_yield, __NR_stat, O_CLOEXEC, stat,
};
use spin::Once;

/// Stays open, among DynamoRIO's protected descriptors, so that a `chroot` does not take it away.
static PROC: Once<dr::file_t> = Once::new();

/// # Safety
/// The call must touch no memory but what the arguments validly point to.
unsafe fn call(number: u32, arguments: [u64; 3]) -> Option<u64> {
    let result: i64;
    // SAFETY: the kernel changes only these registers, and the caller vouches for memory.
    unsafe {
        core::arch::asm!(
            "syscall",
            inlateout("rax") i64::from(number) => result,
            in("rdi") arguments[0],
            in("rsi") arguments[1],
            in("rdx") arguments[2],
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
    unsafe { call(__NR_getpid, [0; 3]).unwrap_or(0) }
}

pub fn yield_processor() {
    // SAFETY: the call touches no memory.
    unsafe { call(__NR_sched_yield, [0; 3]) };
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
    unsafe { call(number, [subject, status.as_mut_ptr() as u64, 0]).map(|_| status.assume_init()) }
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

/// The contents of a file below `/proc`. The first call must come before the program runs.
pub fn read_proc(name: &CStr) -> Option<Vec<u8>> {
    // SAFETY: the path is a C string.
    let proc = PROC.call_once(|| unsafe { dr::dr_open_file(c"/proc".as_ptr(), dr::DR_FILE_READ) });
    let mut contents = Vec::new();
    let mut chunk = [0; 2048];
    // SAFETY: `name` is a C string, a read fills at most `chunk`, and the descriptor is our own.
    unsafe {
        let file = call(__NR_openat, [*proc as u64, name.as_ptr() as u64, O_CLOEXEC.into()])?;
        while let Some(len @ 1..) =
            call(__NR_read, [file, chunk.as_mut_ptr() as u64, chunk.len() as u64])
        {
            contents.extend(&chunk[..len as usize]);
        }
        call(__NR_close, [file, 0, 0]);
    }
    Some(contents)
}
