//! Makes a program's seccomp filter judge the program's calls alone.
//!
//! DynamoRIO makes those from its code cache, and its own from its library. The client's carry a mark.

use alloc::vec::Vec;

use cfx_journal::CODE_CACHE_BASE;
use linux_raw_sys::general::{__NR_prctl, __NR_seccomp};
use linux_raw_sys::prctl::PR_SET_SECCOMP;
use linux_raw_sys::ptrace::*;

use super::{Decision, SystemCall};
use crate::platform::linux::OWN_CALL_MARK;
use crate::platform::read_u64;

/// The upper halves of addresses in the code cache, which starts a little above its base.
const CACHE_START: u32 = (CODE_CACHE_BASE >> 32) as u32;
const CACHE_END: u32 = CACHE_START + 16;

const fn statement(code: u32, if_true: u8, if_false: u8, constant: u32) -> u64 {
    code as u64 | (if_true as u64) << 16 | (if_false as u64) << 24 | (constant as u64) << 32
}

const fn load(offset: usize) -> u64 {
    statement(BPF_LD | BPF_W | BPF_ABS, 0, 0, offset as u32)
}

/// Jumps are relative, so the program's filter works unchanged after this.
const PREFIX: [u64; 7] = [
    load(core::mem::offset_of!(seccomp_data, instruction_pointer) + 4),
    statement(BPF_JMP | BPF_JGE | BPF_K, 0, 3, CACHE_START),
    statement(BPF_JMP | BPF_JGE | BPF_K, 2, 0, CACHE_END),
    load(core::mem::offset_of!(seccomp_data, args) + 5 * 8),
    statement(BPF_JMP | BPF_JEQ | BPF_K, 0, 1, OWN_CALL_MARK),
    statement(BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW),
    statement(BPF_LD | BPF_IMM, 0, 0, 0),
];

pub fn prepare(call: &mut SystemCall) -> Decision {
    let [first, second, program, ..] = call.arguments;
    match (call.number, first as u32, second as u32) {
        // Strict mode knows no exceptions, and ends only programs that break it.
        (__NR_seccomp, SECCOMP_SET_MODE_STRICT, 0)
        | (__NR_prctl, PR_SET_SECCOMP, SECCOMP_MODE_STRICT) => Decision::Answer(0),
        (__NR_seccomp, SECCOMP_SET_MODE_FILTER, _)
        | (__NR_prctl, PR_SET_SECCOMP, SECCOMP_MODE_FILTER) => {
            // The kernel refuses a filter that cannot be read.
            let Some(filter) = read_filter(program) else { return Decision::Make };
            let len = PREFIX.len() + filter.len();
            if len > BPF_MAXINSNS as usize {
                return Decision::Answer(0);
            }
            call.buffer = [&[len as u64, 0][..], &PREFIX, &filter].concat();
            call.buffer[1] = call.buffer[2..].as_ptr() as u64;
            let mut arguments = call.arguments;
            arguments[2] = call.buffer.as_ptr() as u64;
            Decision::Replace(call.number, arguments)
        }
        _ => Decision::Make,
    }
}

fn read_filter(program: u64) -> Option<Vec<u64>> {
    let len =
        Some(read_u64(program)? as u16).filter(|&len| (1..=BPF_MAXINSNS).contains(&len.into()))?;
    let start = read_u64(field!(program, sock_fprog, filter))?;
    super::outputs::items::<u64>(start, len.into()).map(read_u64).collect()
}
