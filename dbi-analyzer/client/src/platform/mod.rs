//! What a Rust program needs from its surroundings, without a C library.

mod heap;
pub mod linux;
mod lock;
pub mod maps;
mod pages;

use core::mem::MaybeUninit;

use cfx_freestanding as _;
use dynamorio_sys as dr;

pub use self::lock::{Mutex, recover_after_fork};
pub use self::pages::ZeroedPages;

#[cfg(not(test))]
#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    crate::process::give_up(&alloc::format!("the analyzer {info}"))
}

/// Takes no memory until it is used, and is never removed.
///
/// # Safety
/// Zeros must be a valid `T`.
pub unsafe fn map_zeros<T>(count: usize) -> &'static [T] {
    let access = dr::DR_MEMPROT_READ | dr::DR_MEMPROT_WRITE;
    // SAFETY: the new mapping is page-aligned and large enough, and the caller vouches for its contents.
    unsafe {
        let start = dr::dr_raw_mem_alloc(count * size_of::<T>(), access, core::ptr::null_mut());
        if start.is_null() {
            crate::process::give_up("out of memory");
        }
        core::slice::from_raw_parts(start.cast(), count)
    }
}

/// Copies the program's memory. Returns false if it is not readable.
pub fn read_bytes(address: u64, bytes: &mut [u8]) -> bool {
    let (from, to) = (address as *const _, bytes.as_mut_ptr().cast());
    // SAFETY: DynamoRIO catches a fault on `from`, and writes no more than `bytes` holds.
    unsafe { dr::dr_safe_read(from, bytes.len(), to, core::ptr::null_mut()) != 0 }
}

pub fn read_u64(address: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    read_bytes(address, &mut bytes).then(|| u64::from_le_bytes(bytes))
}

pub fn read_u32(address: u64) -> Option<u32> {
    let mut bytes = [0; 4];
    read_bytes(address, &mut bytes).then(|| u32::from_le_bytes(bytes))
}

/// The program's registers, during one of the events in which DynamoRIO offers them.
pub fn registers(flags: dr::dr_mcontext_flags_t) -> Option<dr::dr_mcontext_t> {
    // SAFETY: the context is plain integers, and DynamoRIO fills no more than `size` and `flags` say.
    unsafe {
        let mut context: dr::dr_mcontext_t = MaybeUninit::zeroed().assume_init();
        (context.size, context.flags) = (size_of_val(&context), flags);
        (dr::dr_get_mcontext(dr::dr_get_current_drcontext(), &mut context) != 0).then_some(context)
    }
}

pub fn stack_pointer() -> Option<u64> {
    let context = registers(dr::dr_mcontext_flags_t::DR_MC_CONTROL)?;
    // SAFETY: the union's members are two names for one integer.
    Some(unsafe { context.__bindgen_anon_4.rsp })
}

/// Just before a system call.
pub fn set_stack_pointer(address: u64) {
    if let Some(mut context) = registers(dr::dr_mcontext_flags_t::DR_MC_CONTROL) {
        context.__bindgen_anon_4.rsp = address;
        // SAFETY: the context is the program's own, but for the one register.
        unsafe { dr::dr_set_mcontext(dr::dr_get_current_drcontext(), &mut context) };
    }
}
