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
mod signals;
mod sources;
mod threads;

use core::ffi::{c_int, c_void};

use cfx_abi::marker::GS_BASE_EMULATED;
use cfx_journal::records::Exec;
use dynamorio_sys as dr;
use linux_raw_sys::general::{
    __NR_arch_prctl, __NR_clone, __NR_clone3, __NR_close_range, __NR_creat, __NR_execve,
    __NR_execveat, __NR_open, __NR_openat, __NR_openat2, __NR_rt_sigreturn, __NR_vfork,
};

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
}

pub fn start() {
    let was_launched = !exec::arrive();
    sources::start(was_launched);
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
    let mut call = SystemCall { number: number as u32, arguments, room: 0, exec: None };
    call.room = outputs::room(&call);
    match call.number {
        __NR_arch_prctl if arguments[0] == ARCH_SET_GS => {
            thread.set_gs_base(arguments[1]);
            let result = if process().is_hardened { GS_BASE_EMULATED } else { 0 };
            // SAFETY: this is the event's context.
            unsafe { dr::dr_syscall_set_result(context, result) };
            return 0;
        }
        __NR_execve => call.exec = Some(exec::depart(arguments[0], arguments[1], arguments[2])),
        __NR_execveat => call.exec = Some(exec::depart(arguments[1], arguments[2], arguments[3])),
        __NR_clone | __NR_clone3 | __NR_vfork => threads::bequeath(&call, &thread.registers),
        // DynamoRIO visits every number in the range, and never ends if that reaches the largest.
        __NR_close_range => {
            let [first, last, ..] = arguments.map(|argument| argument as u32);
            let last = last.min(linux::descriptor_table_size().unwrap_or(last).max(first));
            // SAFETY: this is the event's context.
            unsafe { dr::dr_syscall_set_param(context, 1, last.min(i32::MAX as u32).into()) };
        }
        __NR_rt_sigreturn => signals::leave_handler(&mut thread.registers),
        _ => {}
    }
    thread.system_call = call;
    1
}

extern "C" fn after_call(context: *mut c_void, _: c_int) {
    // SAFETY: this is the event's context.
    let (thread, result) = unsafe { (Thread::of(context), dr::dr_syscall_get_result(context)) };
    let call = &thread.system_call;
    if let Some(failed) = call.exec {
        failed.awaited_pid.set(0);
    }
    if call.number == __NR_close_range {
        // SAFETY: this is the event's context. The program may count on the register's old value.
        unsafe { dr::dr_syscall_set_param(context, 1, call.arguments[1]) };
    }
    outputs::account(call, result as i64);
    if (result as i64) >= 0 {
        address_space::account(call, result);
        if matches!(call.number, __NR_open | __NR_openat | __NR_openat2 | __NR_creat) {
            sources::identify_files();
        }
    }
}
