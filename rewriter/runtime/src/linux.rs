//! Raw system calls.

use core::arch::asm;
use core::ffi::CStr;

use linux_raw_sys::elf::{Elf_Ehdr, Elf_Phdr, PT_LOAD};
use linux_raw_sys::general::{self, AT_FDCWD, O_CLOEXEC, stat};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub u32);

pub type Result<T = u64> = core::result::Result<T, Errno>;

pub type Arguments = [u64; 6];

pub const PATH_MAX: usize = 4096;

/// Tells the runtime's own calls from the program's, for seccomp filters. It is in the upper half of the
/// [`marked_argument`].
pub const OWN_CALL_MARK: u32 = u32::from_le_bytes(*b"cfx!");

/// An argument of which the kernel ignores at least the upper half.
pub const fn marked_argument(number: u32) -> usize {
    if number == general::__NR_mmap { 4 } else { 5 }
}

/// Makes a call of the runtime's own, with this number from `linux_raw_sys`. Needs an `unsafe` block.
macro_rules! syscall {
    ($number:ident $(, $argument:expr)* $(,)?) => {
        $crate::linux::own_call(linux_raw_sys::general::$number, &[$($crate::linux::Word::word($argument)),*])
    };
}

/// The same for a call that the program asked for, which its seccomp filters judge.
macro_rules! program_call {
    ($number:ident $(, $argument:expr)* $(,)?) => {
        $crate::linux::call(linux_raw_sys::general::$number, &[$($crate::linux::Word::word($argument)),*])
    };
}

/// What fits a register.
pub trait Word {
    fn word(self) -> u64;
}

macro_rules! words {
    ($($kind:ty),*) => {$(
        impl Word for $kind {
            fn word(self) -> u64 {
                self as u64
            }
        }
    )*};
}
words!(u64, usize, i32);

impl Word for u32 {
    fn word(self) -> u64 {
        self.into()
    }
}

impl<T> Word for *const T {
    fn word(self) -> u64 {
        self as u64
    }
}

impl<T> Word for *mut T {
    fn word(self) -> u64 {
        self as u64
    }
}

/// # Safety
/// As for [`call`]. Only `mmap` may have six arguments.
#[inline]
pub unsafe fn own_call(number: u32, arguments: &[u64]) -> Result {
    let mut all: Arguments = core::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    let marked = &mut all[marked_argument(number)];
    *marked = u64::from(OWN_CALL_MARK) << 32 | u64::from(*marked as u32);
    // SAFETY: the caller vouches for the call, to which the mark makes no difference.
    unsafe { call(number, &all) }
}

/// # Safety
/// The arguments must be valid for the call, which must not disturb memory that Rust code relies on.
pub unsafe fn call(number: u32, arguments: &[u64]) -> Result {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let answer: u64;
    // SAFETY: the caller vouches for the call; the kernel changes no other register.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") u64::from(number) => answer,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    decode(answer)
}

pub fn decode(answer: u64) -> Result {
    if answer.wrapping_neg().wrapping_sub(1) < 4095 {
        Err(Errno(answer.wrapping_neg() as u32))
    } else {
        Ok(answer)
    }
}

pub fn encode(result: Result) -> u64 {
    result.unwrap_or_else(|Errno(number)| u64::from(number).wrapping_neg())
}

/// Types of which every bit pattern is a value, so that they can be read from a file or the program.
///
/// # Safety
/// The type must hold only integers and raw pointers.
pub unsafe trait Plain: Sized {
    fn zeroed() -> Self {
        // SAFETY: zero bits are a value of the type.
        unsafe { core::mem::zeroed() }
    }

    fn as_bytes(&self) -> &[u8] {
        // SAFETY: the bytes are those of `self`, which is only ever made from initialized bytes.
        unsafe { core::slice::from_raw_parts((&raw const *self).cast(), size_of::<Self>()) }
    }

    fn as_bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: whatever is written leaves a value of the type.
        unsafe { core::slice::from_raw_parts_mut((&raw mut *self).cast(), size_of::<Self>()) }
    }
}

macro_rules! plain {
    ($($kind:ty),*) => {$(
        // SAFETY: holds only integers and raw pointers.
        unsafe impl $crate::linux::Plain for $kind {}
    )*};
}
plain!(u8, u16, u32, u64, stat, Elf_Ehdr, Elf_Phdr);

// SAFETY: an array has no bytes but its elements'.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

pub fn fill_random(bytes: &mut [u8]) {
    // SAFETY: the kernel writes only within `bytes`.
    if unsafe { syscall!(__NR_getrandom, bytes.as_mut_ptr(), bytes.len(), 0) }
        != Ok(bytes.len() as u64)
    {
        crate::message::stop(format_args!(
            "the kernel gave no randomness, so there can be no masks"
        ));
    }
}

/// What tells one file from another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileIdentity {
    device: u64,
    inode: u64,
}

impl From<&stat> for FileIdentity {
    fn from(status: &stat) -> Self {
        Self { device: status.st_dev, inode: status.st_ino }
    }
}

pub fn identity_of(path: &CStr) -> Result<FileIdentity> {
    status_at(AT_FDCWD, path, 0).map(|status| FileIdentity::from(&status))
}

pub fn status_at(folder: i32, path: &CStr, flags: u32) -> Result<stat> {
    let mut status = stat::zeroed();
    // SAFETY: the kernel reads the path and writes only `status`.
    unsafe { syscall!(__NR_newfstatat, folder, path.as_ptr(), &raw mut status, flags) }?;
    Ok(status)
}

pub fn read_at<T: Plain>(descriptor: u64, offset: u64) -> Result<T> {
    let mut value = T::zeroed();
    // SAFETY: the kernel writes only within `value`, which takes any bytes.
    let length =
        unsafe { syscall!(__NR_pread64, descriptor, &raw mut value, size_of::<T>(), offset) }?;
    if length == size_of::<T>() as u64 {
        Ok(value)
    } else {
        Err(Errno(linux_raw_sys::errno::ENOEXEC))
    }
}

/// A descriptor of the runtime's own, closed before the program could see it.
pub struct File(pub u64);

impl File {
    pub fn open(path: &CStr) -> Result<Self> {
        // SAFETY: the kernel only reads the path.
        unsafe { syscall!(__NR_openat, AT_FDCWD, path.as_ptr(), general::O_RDONLY | O_CLOEXEC) }
            .map(Self)
    }

    /// The loadable segments of an ELF file with this header.
    pub fn segments(&self, header: &Elf_Ehdr) -> impl Iterator<Item = Elf_Phdr> + use<> {
        const AT_ONCE: usize = 16;
        let (descriptor, start, count) = (self.0, header.e_phoff, usize::from(header.e_phnum));
        let read_from = move |first: usize| {
            let mut batch = <[Elf_Phdr; AT_ONCE]>::zeroed();
            let offset = start.wrapping_add(first * size_of::<Elf_Phdr>());
            let size = (count - first).min(AT_ONCE) * size_of::<Elf_Phdr>();
            // SAFETY: the kernel writes only within `batch`, which takes any bytes.
            let length =
                unsafe { syscall!(__NR_pread64, descriptor, &raw mut batch, size, offset) };
            batch.into_iter().take(length.unwrap_or(0) as usize / size_of::<Elf_Phdr>())
        };
        (0..count).step_by(AT_ONCE).flat_map(read_from).filter(|segment| segment.p_type == PT_LOAD)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is this value's alone.
        let _ = unsafe { syscall!(__NR_close, self.0) };
    }
}

/// Compares a byte that may be secret without loading it into a register. The answer is public.
fn is_equal(byte: &u8, wanted: u8) -> bool {
    let answer: u64;
    // SAFETY: only the byte is read.
    unsafe {
        asm!(
            "xor eax, eax; cmp [{byte}], {wanted}; sete al; .byte {public}; lea rax, [rax]",
            byte = in(reg) byte, wanted = in(reg_byte) wanted,
            public = const cfx_abi::marker::PUBLIC_PREFIX,
            out("rax") answer, options(nostack, readonly),
        );
    }
    answer != 0
}

/// For a string whose later bytes may be secret.
pub fn starts_with(string: &CStr, start: &[u8]) -> bool {
    let mut pairs = string.to_bytes().iter().zip(start);
    string.count_bytes() >= start.len() && pairs.all(|(byte, wanted)| is_equal(byte, *wanted))
}

/// A string whose bytes may be secret, and whose length is not.
///
/// # Safety
/// As for [`CStr::from_ptr`].
pub unsafe fn string_at(start: *const u8) -> &'static CStr {
    let mut length = 0;
    // SAFETY: the caller vouches for all bytes up to the NUL.
    unsafe {
        while !is_equal(&*start.add(length), 0) {
            length += 1;
        }
        CStr::from_bytes_with_nul_unchecked(core::slice::from_raw_parts(start, length + 1))
    }
}
