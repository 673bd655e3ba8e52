//! The system-call boundary. The kernel gets unmasked copies, never the program's own memory.

mod bounce;
mod clone;
mod declined;
mod exec;
mod futex;
mod ioctls;
mod ipc;
mod marshal;
mod messages;
mod multiplexed;
mod paths;
mod seccomp;
mod signature;
mod subsystems;
mod table;
mod vdso;

use cfx_abi::layout::ARENA;
use cfx_abi::thread::GATE_JUMP_LENGTH;
use linux_raw_sys::errno::{EACCES, EINVAL};
use linux_raw_sys::general as numbers;
use linux_raw_sys::prctl::{PR_GET_AUXV, PR_SET_SECCOMP};

pub use bounce::{Bounce, Buffer};
pub use futex::ExitWords;
pub use seccomp::is_filtered;
use signature::Signature;
pub use vdso::Vdso;

use crate::linux::{self, Arguments, Errno, Result};
use crate::memory::{Request, access, shadow};
use crate::process::PROCESS;
use crate::signals::{self, RESTART};
use crate::thread::{Register, Thread};
use crate::{gate, limits, title};

pub fn serve(thread: &mut Thread) {
    let number = gate::arguments(thread, [Register::Rax])[0] as u32;
    signals::prepare_for_call(thread);
    title::publish_before(number);
    let result = if let Some(result) = vdso::answer(thread, number) {
        result
    } else if let Some(error) = declined::answer(thread, number) {
        Err(error)
    } else if let Some(signature) =
        multiplexed::signature(thread, number).or_else(|| table::signature(number))
    {
        let arguments = futex::prepare(thread, number, first_arguments(thread, signature.len()));
        dispatch(thread, number, arguments, signature)
    } else {
        gate::stop_here(thread, format_args!("system call {number}, which cfx does not support"))
    };
    match result {
        Err(RESTART) => thread.continuation -= GATE_JUMP_LENGTH,
        result => thread.set_register(Register::Rax, linux::encode(result)),
    }
}

/// The rest are zero. Their registers may hold a secret, which must not be unmasked.
fn first_arguments(thread: &Thread, count: usize) -> Arguments {
    use Register::{R8, R9, R10, Rdi, Rdx, Rsi};
    let mut arguments = [0; 6];
    for (argument, register) in arguments.iter_mut().zip([Rdi, Rsi, Rdx, R10, R8, R9]).take(count) {
        [*argument] = gate::arguments(thread, [register]);
    }
    arguments
}

fn dispatch(
    thread: &mut Thread,
    number: u32,
    arguments: Arguments,
    signature: Signature,
) -> Result {
    let [a, b, c, d, e, f] = arguments;
    match number {
        numbers::__NR_mmap => {
            let request = Request {
                address: a,
                length: b,
                protection: c as u32,
                flags: d as u32,
                descriptor: e,
                offset: f,
            };
            let may_be_written = request.flags & numbers::MAP_ANONYMOUS != 0
                || request.protection & numbers::PROT_WRITE != 0;
            if request.flags & numbers::MAP_SHARED != 0 && may_be_written {
                thread.pages.block.alone = 0;
            }
            let result = PROCESS.lock().map(&request, thread.last_opened);
            if result == Err(Errno(EACCES)) && request.protection & numbers::PROT_EXEC != 0 {
                paths::explain_refused_library(thread, request.descriptor);
            }
            result
        }
        numbers::__NR_munmap => PROCESS.lock().unmap(a, b),
        numbers::__NR_mprotect => {
            let mut process = PROCESS.lock();
            let is_shared = process.memory.shared_files.within(&(a..a.saturating_add(b))).next();
            if is_shared.is_some() && c as u32 & numbers::PROT_WRITE != 0 {
                thread.pages.block.alone = 0;
            }
            process.protect(a, b, c as u32)
        }
        numbers::__NR_madvise => PROCESS.lock().advise(a, b, c as u32),
        numbers::__NR_mremap => PROCESS.lock().remap(a, b, c, d as u32, e),
        numbers::__NR_brk => Ok(PROCESS.lock().set_break(a)),
        numbers::__NR_shmat => {
            thread.pages.block.alone = 0;
            ipc::attach(a, b, c as u32)
        }
        numbers::__NR_shmdt => PROCESS.lock().detach_segment(a),

        // Locked as they are touched: otherwise the kernel would fill in the whole shadow.
        numbers::__NR_mlockall => {
            // Masks that are mapped from now on have to be locked as their data is.
            let _unchanging = PROCESS.lock();
            shadow::note_change(&ARENA);
            // SAFETY: touches no memory.
            unsafe { program_call!(__NR_mlockall, a | u64::from(numbers::MCL_ONFAULT)) }
        }
        numbers::__NR_prctl if a as u32 == PR_GET_AUXV => {
            let vector = PROCESS.lock().auxiliary_vector.clone();
            let length = vector.end - vector.start;
            let mut bounce = Bounce::of(thread);
            access::write_bytes(b, bounce.copy_in(vector.start, length.min(c))?.bytes())
                .map(|()| length)
        }
        numbers::__NR_getrlimit | numbers::__NR_setrlimit | numbers::__NR_prlimit64 => {
            limits::exchange(number, arguments)
        }
        numbers::__NR_prctl if a as u32 == PR_SET_SECCOMP => {
            seccomp::install(thread, number, arguments)
        }
        numbers::__NR_seccomp if a as u32 <= seccomp::SET_MODE_FILTER => {
            seccomp::install(thread, number, arguments)
        }
        numbers::__NR_ioctl if ioctls::signature(b as u32).is_none() => {
            ioctls::call_by_size(thread, arguments)
        }

        numbers::__NR_rt_sigaction => signals::set_action(thread, arguments),
        numbers::__NR_rt_sigprocmask => signals::change_mask(thread, arguments),
        numbers::__NR_rt_sigreturn => signals::return_from_handler(thread),
        numbers::__NR_sigaltstack => signals::set_alternate_stack(thread, arguments),

        numbers::__NR_futex if futex::locks_masked_word(arguments) => {
            futex::lock_masked_word(thread, arguments)
        }
        numbers::__NR_clone => clone::clone(thread, arguments),
        numbers::__NR_fork => clone::clone(thread, clone::FORK),
        numbers::__NR_vfork => clone::clone(thread, clone::VFORK),
        numbers::__NR_exit => clone::exit_thread(thread, a),
        numbers::__NR_arch_prctl => segment_base(thread, a as u32, b),

        numbers::__NR_open | numbers::__NR_openat => paths::open(thread, number, arguments),
        numbers::__NR_readlink | numbers::__NR_readlinkat => {
            paths::read_link(thread, number, arguments, signature)
        }
        numbers::__NR_execve | numbers::__NR_execveat => exec::execute(thread, number, arguments),

        numbers::__NR_sendmsg => messages::send(thread, a, b, c),
        numbers::__NR_recvmsg => messages::receive(thread, a, b, c),
        numbers::__NR_sendmmsg => messages::send_many(thread, arguments),
        numbers::__NR_recvmmsg => messages::receive_many(thread, arguments),

        _ => marshal::call(thread, number, arguments, signature),
    }
}

/// `arch_prctl`. The real segment bases belong to the runtime.
fn segment_base(thread: &mut Thread, operation: u32, address: u64) -> Result {
    const SET_GS: u32 = 0x1001;
    const GET_FS: u32 = 0x1003;
    const GET_GS: u32 = 0x1004;
    match operation {
        numbers::ARCH_SET_FS => thread.pages.block.thread_pointer = address,
        GET_FS => access::write(address, &thread.pages.block.thread_pointer)?,
        GET_GS => access::write(address, &0_u64)?,
        SET_GS => gate::stop_here(
            thread,
            format_args!("the program sets the GS base, which cfx uses for masks"),
        ),
        _ => return Err(Errno(EINVAL)),
    }
    Ok(0)
}
