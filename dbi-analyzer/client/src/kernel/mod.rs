//! What the kernel does to the program's memory and registers.

#![expect(non_upper_case_globals, reason = "the numbers of system calls keep the kernel's names")]

/// The address of a field of the structure at `$address`.
macro_rules! field {
    ($address:expr, $structure:ty, $name:ident) => {
        u64::wrapping_add($address, core::mem::offset_of!($structure, $name) as u64)
    };
}

mod address_space;
mod exec;
mod outputs;
mod seccomp;
mod signals;
mod sources;
mod threads;
mod timers;
mod transfers;
pub mod variables;

use alloc::vec::Vec;
use core::ffi::{c_int, c_void};

use cfx_abi::marker::GS_BASE_EMULATED;
use cfx_journal::records::Exec;
use dynamorio_sys as dr;
use linux_raw_sys::general::*;

pub use self::threads::inherited_registers;
use crate::platform::linux;
use crate::process::process;
use crate::thread::Thread;

const ARCH_SET_GS: u64 = 0x1001;

/// The call that a thread is in.
#[derive(Default)]
pub struct SystemCall {
    number: u32,
    arguments: [u64; 6],
    /// The room that the program gave for an address or an option, before the kernel overwrote that number.
    room: u64,
    exec: Option<&'static Exec>,
    moving: address_space::Moving,
    /// What the arguments of a replacement point at.
    buffer: Vec<u64>,
    is_replaced: bool,
    /// Then no other thread may be in the middle of its work.
    copies_process: bool,
}

impl SystemCall {
    /// What a thread is in between calls, and at its start.
    pub fn none() -> Self {
        Self { number: u32::MAX, ..Self::default() }
    }
}

enum Decision {
    Make,
    /// Make this call in its place.
    Replace(u32, [u64; 6]),
    Answer(u64),
}

pub fn start() {
    let was_launched = !exec::arrive();
    sources::start(was_launched);
    variables::start();
    signals::start();
    // SAFETY: every callback has the type that is asked for.
    unsafe {
        dr::dr_register_filter_syscall_event(Some(every_call));
        dr::dr_register_pre_syscall_event(Some(before_call));
        dr::dr_register_post_syscall_event(Some(after_call));
    }
}

pub fn after_fork() {
    sources::after_fork();
    threads::after_fork();
    timers::after_fork();
}

extern "C" fn every_call(_: *mut c_void, _: c_int) -> dr::bool_ {
    1
}

/// Returns whether the call is to be made.
extern "C" fn before_call(context: *mut c_void, number: c_int) -> dr::bool_ {
    // SAFETY: this is the event's context, and a call has six arguments.
    let (thread, arguments) = unsafe {
        let argument = |position| dr::dr_syscall_get_param(context, position as c_int);
        (Thread::of(context), core::array::from_fn(argument))
    };
    thread.take_turn();
    thread.settle();
    let mut call = SystemCall { number: number as u32, arguments, ..SystemCall::default() };
    call.room = outputs::room(&call);
    address_space::prepare(&mut call);
    transfers::prepare(&call);
    match decide(&mut call, thread) {
        Decision::Make => {}
        Decision::Replace(number, arguments) => {
            call.is_replaced = true;
            // SAFETY: this is the event's context, and the thread keeps what the arguments point at.
            unsafe {
                dr::dr_syscall_set_sysnum(context, number as c_int);
                set_arguments(context, arguments);
            }
        }
        Decision::Answer(result) => {
            // SAFETY: this is the event's context.
            unsafe { dr::dr_syscall_set_result(context, result) };
            return 0;
        }
    }
    if !call.copies_process {
        thread.give_turn_up();
    }
    thread.system_call = call;
    1
}

fn decide(call: &mut SystemCall, thread: &mut Thread) -> Decision {
    let mut arguments = call.arguments;
    match call.number {
        __NR_arch_prctl if arguments[0] == ARCH_SET_GS => {
            thread.set_gs_base(arguments[1]);
            return Decision::Answer(if process().is_hardened { GS_BASE_EMULATED } else { 0 });
        }
        __NR_execve | __NR_execveat => return exec::prepare(call),
        __NR_seccomp | __NR_prctl => return seccomp::prepare(call),
        __NR_timer_settime => return timers::prepare(call),
        // DynamoRIO visits every number in the range, and never ends if that reaches the largest.
        __NR_close_range => {
            let [first, last, ..] = arguments.map(|argument| argument as u32);
            let last = last.min(linux::descriptor_table_size().unwrap_or(last).max(first));
            arguments[1] = last.min(i32::MAX as u32).into();
            return Decision::Replace(call.number, arguments);
        }
        __NR_clone | __NR_clone3 | __NR_fork | __NR_vfork => threads::prepare(call, thread),
        __NR_rt_sigreturn => {
            signals::leave_handler(thread);
            signals::complete_frame(&mut call.buffer);
        }
        _ => {}
    }
    Decision::Make
}

/// # Safety
/// `context` must be that of the current system call's event.
unsafe fn set_arguments(context: *mut c_void, arguments: [u64; 6]) {
    for (position, argument) in (0..).zip(arguments) {
        // SAFETY: the caller vouches for the context, and a call has six arguments.
        unsafe { dr::dr_syscall_set_param(context, position, argument) };
    }
}

extern "C" fn after_call(context: *mut c_void, _: c_int) {
    // SAFETY: this is the event's context.
    let (thread, result) = unsafe { (Thread::of(context), dr::dr_syscall_get_result(context)) };
    thread.take_turn();
    thread.settle();
    let call = &mut core::mem::replace(&mut thread.system_call, SystemCall::none());
    if let Some(failed) = call.exec {
        failed.awaited_pid.set(0);
    }
    if call.is_replaced {
        // SAFETY: this is the event's context. The program may count on the registers' old values.
        unsafe { set_arguments(context, call.arguments) };
    }
    let success = Some(result).filter(|&result| result as i64 >= 0);
    outputs::account(call, result as i64);
    address_space::account(call, success);
    if let Some(result) = success {
        transfers::account(call, result);
        timers::account(call);
        match call.number {
            __NR_open | __NR_creat => opened(result as u32, AT_FDCWD as u64, call.arguments[0]),
            __NR_openat | __NR_openat2 => {
                opened(result as u32, call.arguments[0], call.arguments[1])
            }
            __NR_memfd_create => process().commons.channels.opened(result as u32),
            __NR_bind => sources::identify_socket(call.arguments[0] as u32),
            _ => {}
        }
    }
}

fn opened(descriptor: u32, folder: u64, path: u64) {
    sources::identify_files();
    sources::identify_in_folders(descriptor, folder, path);
    process().commons.channels.opened(descriptor);
}
