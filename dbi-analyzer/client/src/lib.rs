//! The DynamoRIO client that tracks secrets.
//!
//! `code` splits each block of the program into segments and plants a call after each. `execution`
//! then applies the segment's rules to the thread's registers and to `memory`. `kernel` accounts for
//! what system calls and signals do. `compiled` does the work of `execution` for segments that run
//! often, while threads take `turns`. `findings` keeps call stacks, and what secrets steered. All results go into the journal.

#![no_std]

extern crate alloc;

mod code;
mod commons;
mod compiled;
mod counts;
mod execution;
mod findings;
mod kernel;
mod memory;
mod platform;
mod process;
mod thread;
mod turns;

use core::ffi::{c_char, c_int, c_void};

use dynamorio_sys as dr;

#[unsafe(no_mangle)]
static _USES_DR_VERSION_: c_int = dr::_USES_DR_VERSION_;

#[unsafe(no_mangle)]
extern "C" fn dr_client_main(id: dr::client_id_t, _: c_int, _: *const *const c_char) {
    process::start(id);
    findings::start();
    thread::reserve_slots();
    code::start();
    kernel::start();
    // SAFETY: this is the client's initialization, and every callback has the type that is asked for.
    unsafe {
        // The journal is always up to date, so an exit need not wait for other threads.
        dr::dr_set_process_exit_behavior(
            dr::dr_exit_flags_t::DR_EXIT_MULTI_THREAD
                | dr::dr_exit_flags_t::DR_EXIT_SKIP_THREAD_EXIT,
        );
        dr::dr_register_thread_init_event(Some(thread::on_start));
        dr::dr_register_thread_exit_event(Some(thread::on_exit));
        dr::dr_register_fork_init_event(Some(on_fork));
    }
}

extern "C" fn on_fork(context: *mut c_void) {
    code::after_fork();
    compiled::after_fork();
    findings::after_fork();
    kernel::after_fork();
    memory::after_fork();
    // SAFETY: this is the event's context.
    let thread = unsafe { thread::Thread::of(context) };
    turns::after_fork(thread.turn.as_ref());
}
