//! The DynamoRIO client that tracks secrets.

#![no_std]

#[cfg(not(test))]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: DynamoRIO may be asked to abort at any time.
    unsafe { dynamorio_sys::dr_abort() };
    loop {
        core::hint::spin_loop();
    }
}
