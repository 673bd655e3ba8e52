//! The launcher and runtime of a hardened program.
//!
//! It maps the program and its loader, enters their translated code, and from then on stands between
//! that code and the kernel, which knows nothing of masks.

#![no_std]
#![no_main]

#[macro_use]
mod linux;
#[macro_use]
mod message;

mod bindings;
mod drift;
mod gate;
mod limits;
mod manifest;
mod memory;
mod modules;
mod mutex;
mod process;
mod signals;
mod sources;
mod startup;
mod syscalls;
mod thread;
mod title;
mod turns;

use cfx_freestanding as _;

#[cfg(not(test))]
#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    stop!("internal error: {info}")
}
