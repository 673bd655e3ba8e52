//! The processor's protection keys, by which each thread has rights of its own to the pages of the shadow.

use core::arch::asm;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize};

use cfx_abi::xsave::HEADER;
use linux_raw_sys::general::{__WCLONE, RLIMIT_CORE};
use linux_raw_sys::prctl::PR_GET_SECCOMP;

use crate::process::settings;
use crate::syscalls::is_filtered;

/// One key is the default, and one is for frozen pages.
pub const DOMAINS: usize = 14;

/// The bit of the rights register in an `xsave` header.
const COMPONENT: u32 = 9;

/// That of frozen pages, and then one for each domain. Zero where there is none.
static KEYS: [AtomicU8; 1 + DOMAINS] = [const { AtomicU8::new(0) }; _];

/// Where an `xsave` area has the rights register.
static SAVED_AT: AtomicUsize = AtomicUsize::new(0);

/// The value of that register.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Rights(u32);

impl Rights {
    pub const ALL: Self = Self(0);

    /// To use the domain's own pages, and to read frozen ones.
    pub fn of(domain: usize) -> Self {
        const NO_ACCESS: u32 = 0x5555_5554;
        Self(NO_ACCESS & !(3 << (2 * of_domain(domain))) ^ 3 << (2 * frozen()))
    }

    pub fn install(self) {
        // SAFETY: there are rights only once keys have been allocated, so the processor has the instruction.
        // The default key stays open, and with it all of Rust's memory.
        unsafe {
            asm!("wrpkru", in("eax") self.0, in("ecx") 0, in("edx") 0, options(nostack, preserves_flags))
        };
    }

    /// For the vector state of a signal frame.
    pub fn put_into(self, state: &mut [u8]) {
        let at = SAVED_AT.load(Relaxed);
        if let Some(saved) = state.get_mut(at..at + size_of::<u32>()) {
            saved.copy_from_slice(&self.0.to_le_bytes());
            state[HEADER + COMPONENT as usize / 8] |= 1 << (COMPONENT % 8);
        }
    }
}

pub fn frozen() -> u32 {
    KEYS[0].load(Relaxed).into()
}

pub fn of_domain(domain: usize) -> u32 {
    KEYS[1 + domain].load(Relaxed).into()
}

/// Returns whether there is a key for each domain.
pub fn allocate() -> bool {
    // The verifier judges one store at a time.
    if frozen() == 0
        && !settings().is_emulated
        && PROCESSORS.load(Relaxed) > 1
        && survives_allocating()
    {
        for key in &KEYS {
            // SAFETY: touches no memory.
            key.store(unsafe { syscall!(__NR_pkey_alloc, 0, 0) }.unwrap_or(0) as u8, Relaxed);
        }
        SAVED_AT.store(core::arch::x86_64::__cpuid_count(0xd, COMPONENT).ebx as usize, Relaxed);
    }
    KEYS.iter().all(|key| key.load(Relaxed) != 0)
}

/// How many the process was started with. Its threads and children may each be bound to one later.
static PROCESSORS: AtomicU32 = AtomicU32::new(0);

/// Whether the process was started under a seccomp filter. Set before the program runs.
static IS_CONFINED: AtomicBool = AtomicBool::new(false);

pub fn note_surroundings() {
    let mut set = [0_u64; 64];
    // SAFETY: the kernel writes only `set`.
    let _ = unsafe { syscall!(__NR_sched_getaffinity, 0, size_of_val(&set), &raw mut set) };
    PROCESSORS.store(set.iter().map(|word| word.count_ones()).sum(), Relaxed);
    // SAFETY: touches no memory.
    let mode = unsafe { syscall!(__NR_prctl, PR_GET_SECCOMP) };
    IS_CONFINED.store(mode.is_ok_and(|mode| mode != 0), Relaxed);
}

/// A filter from outside may kill for these calls, as systemd's usual one does. So a child tries them first.
fn survives_allocating() -> bool {
    if !IS_CONFINED.load(Relaxed) {
        return true;
    }
    if is_filtered() {
        return false;
    }
    let (no_dump, mut status, mask) = ([0_u64; 2], 1_u32, crate::signals::block_all());
    // SAFETY: the child has its own memory, and ends at once with no signal. The kernel writes only `status`.
    unsafe {
        match syscall!(__NR_clone, 0, 0, 0, 0, 0) {
            Ok(0) => {
                let _ = syscall!(__NR_prlimit64, 0, RLIMIT_CORE, &raw const no_dump, 0);
                let tried = syscall!(__NR_pkey_alloc, 0, 0)
                    .and_then(|key| syscall!(__NR_pkey_mprotect, 0, 0, 0, key));
                let _ = syscall!(__NR_exit, u32::from(tried.is_err()));
            }
            Ok(child) => _ = syscall!(__NR_wait4, child, &raw mut status, __WCLONE, 0),
            Err(_) => {}
        }
    }
    crate::signals::restore_mask(mask);
    status == 0
}
