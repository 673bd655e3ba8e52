//! The system-call boundary. The kernel gets unmasked copies, and the program's own memory only if that is [`direct`].

mod bounce;
mod clone;
mod declined;
mod descriptors;
mod direct;
mod exec;
mod futex;
mod ioctls;
mod ipc;
mod marshal;
mod messages;
mod paths;
mod seccomp;
mod vdso;

use cfx_abi::layout::{ARENA, PAGE};
use cfx_abi::syscalls::{self, Caller, Signature, Unknown};
use cfx_abi::thread::GATE_JUMP_LENGTH;
use linux_raw_sys::errno::{EACCES, EINVAL};
use linux_raw_sys::general as numbers;
use linux_raw_sys::prctl::{PR_GET_AUXV, PR_GET_TID_ADDRESS, PR_SET_SECCOMP};

pub use bounce::{Bounce, Buffer, Mapped};
pub use futex::{ExitWords, prepare_for_being_killed};
pub use seccomp::is_filtered;
pub use vdso::Vdso;

use crate::linux::{self, Arguments, Errno, Result};
use crate::memory::shared_objects::{self, Masks};
use crate::memory::{Request, access, has_shared_files, lock_alone, lock_for_change, shadow};
use crate::process::PROCESS;
use crate::signals::{self, RESTART};
use crate::thread::{Register, Thread};
use crate::turns::{Pace, has_parallel_threads};
use crate::{gate, limits, sources, title};

pub fn serve(thread: &mut Thread) {
    let number = gate::arguments(thread, [Register::Rax])[0] as u32;
    // It counts as public from here on, so it gets none of the status flags.
    thread.set_register(Register::R11, signals::PLAIN_FLAGS);
    signals::prepare_for_call(thread);
    // The title is on the first thread's stack, which others would have to take from it.
    if !thread.has_creator || !has_parallel_threads() {
        title::publish_before(number);
    }
    let result = if let Some(result) = vdso::answer(thread, number) {
        result
    } else if let Some(error) = declined::answer(thread, number) {
        Err(error)
    } else {
        let signature =
            syscalls::signature(number, &Program(thread)).unwrap_or_else(|unknown| match unknown {
                Unknown::Call => gate::stop_here(
                    thread,
                    format_args!("system call {number}, which cfx does not support"),
                ),
                Unknown::Operation { call, operation } => gate::stop_here(
                    thread,
                    format_args!("{call} {operation:#x}, which cfx does not support"),
                ),
            });
        let arguments = first_arguments(thread, signature.len());
        descriptors::before(number, arguments);
        let had_shared_files = has_shared_files();
        let result = dispatch(thread, number, arguments, signature);
        if has_shared_files() != had_shared_files {
            // Each catches up as it goes on.
            thread.turn.stop_own_threads();
        }
        result.inspect(|result| descriptors::after(number, arguments, *result))
    };
    match result {
        Err(RESTART) => thread.continuation -= GATE_JUMP_LENGTH,
        result => thread.set_register(Register::Rax, linux::encode(result)),
    }
}

struct Program<'a>(&'a Thread);

impl Caller for Program<'_> {
    fn argument(&self, position: usize) -> u64 {
        use Register::{R8, R9, R10, Rdi, Rdx, Rsi};
        gate::arguments(self.0, [[Rdi, Rsi, Rdx, R10, R8, R9][position]])[0]
    }

    fn read(&self, address: u64, width: u8) -> core::result::Result<u32, u32> {
        if width == 2 { access::read::<u16>(address).map(u32::from) } else { access::read(address) }
            .map_err(|error| error.0)
    }

    fn semaphore_count(&self, set: u64) -> core::result::Result<u64, u32> {
        ipc::semaphore_count(set).map_err(|error| error.0)
    }
}

/// The rest are zero. Their registers may hold a secret, which must not be unmasked.
fn first_arguments(thread: &Thread, count: usize) -> Arguments {
    core::array::from_fn(
        |position| if position < count { Program(thread).argument(position) } else { 0 },
    )
}

pub fn pace_of(number: u32, arguments: &Arguments) -> Pace {
    use numbers::*;
    let command = arguments[1] as u32 & FUTEX_CMD_MASK as u32;
    #[expect(non_upper_case_globals, reason = "the kernel's names")]
    match number {
        __NR_futex if matches!(command, FUTEX_WAKE | FUTEX_WAKE_BITSET) => Pace::Quick,
        __NR_read | __NR_readv if sources::is_regular_file(arguments[0]) => Pace::Quick,
        __NR_read | __NR_readv | __NR_recvfrom | __NR_recvmsg => Pace::Reads,
        __NR_futex | __NR_accept | __NR_accept4 | __NR_connect | __NR_poll | __NR_ppoll
        | __NR_select | __NR_pselect6 | __NR_epoll_wait | __NR_epoll_pwait | __NR_epoll_pwait2
        | __NR_nanosleep | __NR_clock_nanosleep | __NR_sched_yield | __NR_pause
        | __NR_rt_sigsuspend | __NR_rt_sigtimedwait | __NR_wait4 | __NR_waitid | __NR_semop
        | __NR_semtimedop | __NR_msgrcv | __NR_mq_timedreceive | __NR_flock | __NR_fsync
        | __NR_fdatasync | __NR_execve | __NR_execveat | __NR_exit_group => Pace::Waits,
        _ => Pace::Quick,
    }
}

/// `mmap`
fn map(
    thread: &mut Thread,
    [address, length, protection, flags, descriptor, offset]: Arguments,
) -> Result {
    let (protection, mut flags) = (protection as u32, flags as u32);
    let (is_file, is_shared) =
        (flags & numbers::MAP_ANONYMOUS == 0, flags & numbers::MAP_SHARED != 0);
    let is_writable = protection & numbers::PROT_WRITE != 0;
    let is_secret = is_file
        && protection & numbers::PROT_EXEC == 0
        && !(is_shared && is_writable)
        && sources::is_mapped_as_secret(descriptor, is_shared);
    if is_secret {
        flags = flags & !numbers::MAP_SHARED_VALIDATE | numbers::MAP_PRIVATE;
    } else if is_shared && (!is_file || is_writable) {
        thread.pages.block.alone = 0;
    }
    let is_marked = is_file && sources::is_marked(descriptor);
    if is_marked && !is_shared {
        shared_objects::refuse_if_mapped(descriptor);
    }
    let masks = (is_marked && is_shared).then(|| Masks::of(descriptor)).flatten();
    if let Some(masks) = &masks {
        masks.prepare(thread.turn.family_number()?)?;
    }
    let replaced = if flags & numbers::MAP_FIXED == 0 { 0 } else { length };
    let mut process = match is_secret {
        true => lock_alone(&mut thread.turn),
        false => lock_for_change(&mut thread.turn, address, replaced),
    };
    let result = process.map(
        &Request {
            address,
            length,
            protection,
            flags,
            descriptor,
            offset,
            masks: masks.as_ref().map(|masks| masks.file.0),
        },
        thread.last_opened,
    );
    if let (true, Ok(start)) = (is_secret, result) {
        let masked =
            process.mask_mapped_file(&(start..start + length.next_multiple_of(PAGE)), protection);
        masked.inspect_err(|_| _ = process.unmap(start, length))?;
    }
    let needs_turns = protection & numbers::PROT_EXEC != 0 && process.modules.need_turns();
    drop(process);
    if needs_turns {
        thread.turn.take_turns_for_good();
    }
    if result == Err(Errno(EACCES)) && protection & numbers::PROT_EXEC != 0 {
        paths::explain_refused_library(thread, descriptor);
    }
    result
}

fn dispatch(
    thread: &mut Thread,
    number: u32,
    arguments: Arguments,
    signature: Signature,
) -> Result {
    let [a, b, c, d, e, _] = arguments;
    match number {
        numbers::__NR_mmap => map(thread, arguments),
        numbers::__NR_munmap => lock_for_change(&mut thread.turn, a, b).unmap(a, b),
        numbers::__NR_mprotect => {
            let mut process = lock_for_change(&mut thread.turn, a, b);
            let is_shared = process.memory.shared_files.within(&(a..a.saturating_add(b))).next();
            if is_shared.is_some() && c as u32 & numbers::PROT_WRITE != 0 {
                thread.pages.block.alone = 0;
            }
            process.protect(a, b, c as u32)
        }
        numbers::__NR_madvise => {
            if c as u32 == numbers::MADV_REMOVE {
                thread.turn.stop_others();
            }
            lock_for_change(&mut thread.turn, a, b).advise(a, b, c as u32)
        }
        numbers::__NR_mremap => lock_alone(&mut thread.turn).remap(a, b, c, d as u32, e),
        numbers::__NR_brk => {
            let freed = a.checked_next_multiple_of(PAGE).unwrap_or(0);
            Ok(lock_for_change(&mut thread.turn, freed, PAGE).set_break(a))
        }
        numbers::__NR_shmat => {
            thread.pages.block.alone = 0;
            ipc::attach(thread, a, b, c as u32)
        }
        numbers::__NR_shmget => ipc::find_segment(thread, arguments, signature),
        numbers::__NR_shmctl => ipc::control_segment(thread, arguments, signature),
        numbers::__NR_shmdt => lock_alone(&mut thread.turn).detach_segment(a),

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
        numbers::__NR_seccomp if a as u32 <= syscalls::SET_MODE_FILTER => {
            seccomp::install(thread, number, arguments)
        }
        numbers::__NR_ioctl if syscalls::ioctls::signature(b as u32).is_none() => {
            ioctls::call_by_size(thread, arguments)
        }

        numbers::__NR_rt_sigaction => signals::set_action(thread, arguments),
        numbers::__NR_rt_sigprocmask => signals::change_mask(thread, arguments),
        numbers::__NR_rt_sigreturn => signals::return_from_handler(thread),
        numbers::__NR_sigaltstack => signals::set_alternate_stack(thread, arguments),

        numbers::__NR_futex => futex::call(thread, arguments, signature),
        numbers::__NR_set_tid_address => {
            thread.exit_words.thread_id = a;
            // SAFETY: the kernel gets no address.
            unsafe { program_call!(__NR_set_tid_address, 0) }
        }
        numbers::__NR_prctl if a as u32 == PR_GET_TID_ADDRESS => {
            access::write(b, &thread.exit_words.thread_id).map(|()| 0)
        }
        numbers::__NR_set_robust_list => marshal::call(thread, number, arguments, signature)
            .inspect(|_| thread.exit_words.robust_list = a),
        numbers::__NR_setuid | numbers::__NR_setreuid | numbers::__NR_setresuid => {
            thread.turn.expect_other_user();
            marshal::call(thread, number, arguments, signature)
        }
        numbers::__NR_clone => clone::clone(thread, arguments),
        numbers::__NR_fork => clone::clone(thread, clone::FORK),
        numbers::__NR_vfork => clone::clone(thread, clone::VFORK),
        numbers::__NR_exit => clone::exit_thread(thread, a),
        numbers::__NR_arch_prctl => segment_base(thread, a as u32, b),

        numbers::__NR_open | numbers::__NR_openat => paths::open(thread, number, arguments),
        numbers::__NR_unlink => paths::remove(thread, a),
        numbers::__NR_openat2 => paths::open_with_rules(thread, arguments, signature),
        numbers::__NR_readlink | numbers::__NR_readlinkat => {
            paths::read_link(thread, number, arguments, signature)
        }
        numbers::__NR_execve | numbers::__NR_execveat => exec::execute(thread, number, arguments),

        numbers::__NR_sendmsg => messages::send(thread, a, b, c),
        numbers::__NR_recvmsg => messages::receive(thread, a, b, c),
        numbers::__NR_sendmmsg => messages::send_many(thread, arguments),
        numbers::__NR_recvmmsg => messages::receive_many(thread, arguments),

        _ => direct::transfer(thread, number, arguments)
            .unwrap_or_else(|| marshal::call(thread, number, arguments, signature)),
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
