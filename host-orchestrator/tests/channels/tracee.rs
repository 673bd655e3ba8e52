//! A program under `ptrace` whose runs differ in nothing but its input: the same addresses and randomness.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use libc::{c_int, c_uint, user_regs_struct};

/// The system call that a program makes before and after the part to trace.
pub const MARKER: u64 = libc::SYS_getppid as u64;

const SYSTEM_CALL_STOP: c_int = libc::SIGTRAP | 0x80;

/// Always stopped between calls, and killed when dropped.
pub struct Tracee {
    child: Child,
    memory: File,
    random: fastrand::Rng,
}

impl Tracee {
    /// Runs `command` until its first marker has returned.
    pub fn start(mut command: Command) -> Self {
        let prepare = || {
            // SAFETY: neither call takes a pointer.
            let has_failed = unsafe {
                libc::personality(libc::ADDR_NO_RANDOMIZE as _) == -1
                    || libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize) == -1
            };
            if has_failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        // SAFETY: `prepare` only makes system calls.
        let child = unsafe { command.pre_exec(prepare) }.stdout(Stdio::null()).spawn().unwrap();
        assert_eq!(wait_for_stop(&child), libc::SIGTRAP);
        let path = format!("/proc/{}/mem", child.id());
        let memory = File::options().read(true).write(true).open(path).unwrap();
        let mut tracee = Self { child, memory, random: fastrand::Rng::with_seed(7) };
        let options = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL;
        tracee.request(libc::PTRACE_SETOPTIONS, options as usize);
        tracee.replace_randomness(tracee.auxiliary_value(libc::AT_RANDOM), 16);
        tracee.run_to_marker();
        tracee
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn registers(&self) -> user_regs_struct {
        // SAFETY: the structure holds only integers.
        let mut registers: user_regs_struct = unsafe { std::mem::zeroed() };
        self.request(libc::PTRACE_GETREGS, (&raw mut registers).expose_provenance());
        registers
    }

    /// Fewer than `length` where the mapping ends.
    pub fn bytes_at(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let read = self.memory.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(read);
        bytes
    }

    /// If the instruction faults, the program stops at the start of its handler.
    pub fn step(&self) {
        self.resume_until(libc::PTRACE_SINGLESTEP, libc::SIGTRAP);
    }

    /// Passes other signals on: the runtime maps some of its memory when it is first touched.
    fn resume_until(&self, request: c_uint, wanted: c_int) {
        let mut signal = 0;
        while signal != wanted {
            self.request(request, signal as usize);
            signal = wait_for_stop(&self.child);
        }
    }

    fn run_to_marker(&mut self) {
        loop {
            for _entry_and_exit in 0..2 {
                self.resume_until(libc::PTRACE_SYSCALL, SYSTEM_CALL_STOP);
            }
            let registers = self.registers();
            if registers.orig_rax == MARKER {
                return;
            }
            if registers.orig_rax == libc::SYS_getrandom as u64 {
                self.replace_randomness(registers.rdi, registers.rax.try_into().unwrap());
            }
        }
    }

    fn replace_randomness(&mut self, address: u64, length: usize) {
        let bytes = Vec::from_iter((0..length).map(|_| self.random.u8(..)));
        self.memory.write_all_at(&bytes, address).unwrap();
    }

    fn auxiliary_value(&self, key: u64) -> u64 {
        let vector = fs::read(format!("/proc/{}/auxv", self.id())).unwrap();
        let words = Vec::from_iter(vector.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)));
        words.chunks(2).find(|entry| entry[0] == key).unwrap()[1]
    }

    fn request(&self, request: c_uint, data: usize) {
        // SAFETY: only PTRACE_GETREGS takes `data` as a pointer, and `registers` gives it room.
        let result = unsafe { libc::ptrace(request, self.id(), 0usize, data) };
        assert_eq!(result, 0, "ptrace: {}", io::Error::last_os_error());
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        // If `wait_for_stop` saw the child end, its id may be another process's by now.
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

fn wait_for_stop(child: &Child) -> c_int {
    let (id, mut status) = (child.id().cast_signed(), 0);
    // SAFETY: the call writes only to `status`.
    assert_eq!(unsafe { libc::waitpid(id, &mut status, 0) }, id);
    assert!(libc::WIFSTOPPED(status), "the program ended before a marker, with {status:#x}");
    libc::WSTOPSIG(status)
}
