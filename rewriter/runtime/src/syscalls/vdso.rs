//! The vDSO is not translated, so the program does not see it. The runtime calls it in place of the kernel.

use core::ffi::CStr;
use core::ops::Range;

use linux_raw_sys::elf::{
    DT_HASH, DT_NULL, DT_STRTAB, DT_SYMTAB, Elf_Ehdr, Elf_Phdr, Elf_Sym, PT_DYNAMIC, PT_LOAD,
};
use linux_raw_sys::general::{
    __NR_clock_getres, __NR_clock_gettime, __NR_getcpu, __NR_gettimeofday, __NR_time,
    CLOCK_MONOTONIC,
};

use super::first_arguments;
use crate::linux::{self, Plain, Result};
use crate::memory::access;
use crate::process::settings;
use crate::thread::Thread;

/// Each call's function, and how many bytes it writes through each of its first two arguments.
const FUNCTIONS: [(u32, &CStr, [usize; 2]); 5] = [
    (__NR_clock_gettime, c"__vdso_clock_gettime", [0, 16]),
    (__NR_gettimeofday, c"__vdso_gettimeofday", [16, 8]),
    (__NR_time, c"__vdso_time", [8, 0]),
    (__NR_clock_getres, c"__vdso_clock_getres", [0, 16]),
    (__NR_getcpu, c"__vdso_getcpu", [4, 4]),
];

type Function = unsafe extern "C" fn(u64, u64, u64) -> u64;

pub struct Vdso {
    pub code: Range<u64>,
    functions: [Option<Function>; FUNCTIONS.len()],
}

impl Vdso {
    pub const NONE: Self = Self { code: 0..0, functions: [None; FUNCTIONS.len()] };

    pub fn monotonic_time(&self) -> Option<[u64; 2]> {
        let mut time = [0; 2];
        // SAFETY: the first function is `clock_gettime`, which writes only `time`.
        let answer = unsafe { self.functions[0]?(CLOCK_MONOTONIC.into(), &raw mut time as u64, 0) };
        (answer as u32 == 0).then_some(time)
    }

    /// # Safety
    /// `base` must be what the kernel gave as `AT_SYSINFO_EHDR`.
    pub unsafe fn at(base: u64) -> Option<Self> {
        // SAFETY: the kernel maps a whole, well-formed ELF file there for the life of the process.
        unsafe {
            let header = &*(base as *const Elf_Ehdr);
            let first = (base + header.e_phoff as u64) as *const Elf_Phdr;
            let segments = core::slice::from_raw_parts(first, header.e_phnum.into());
            let segment = |kind| segments.iter().find(|segment| segment.p_type == kind);
            let load = segment(PT_LOAD)?;
            let bias = base.wrapping_sub(load.p_vaddr as u64);
            let dynamic = (base + segment(PT_DYNAMIC)?.p_offset as u64) as *const [usize; 2];
            let table = |wanted| {
                let entries = (0..usize::MAX).map(|index| *dynamic.add(index));
                let mut entries = entries.take_while(|[tag, _]| *tag != DT_NULL);
                entries.find(|[tag, _]| *tag == wanted).map(|[_, at]| bias.wrapping_add(at as u64))
            };
            let count = *(table(DT_HASH)? as *const u32).add(1);
            let symbols =
                core::slice::from_raw_parts(table(DT_SYMTAB)? as *const Elf_Sym, count as usize);
            let names = table(DT_STRTAB)?;
            let name_of =
                |symbol: &Elf_Sym| CStr::from_ptr((names + u64::from(symbol.st_name)) as *const _);
            let functions = FUNCTIONS.map(|(_, name, _)| {
                let symbol = symbols.iter().find(|symbol| name_of(symbol) == name)?;
                Some(core::mem::transmute::<u64, Function>(
                    bias.wrapping_add(symbol.st_value as u64),
                ))
            });
            Some(Self { code: base..base + load.p_memsz as u64, functions })
        }
    }
}

/// `None` for a call that the kernel has to answer. Programs read clocks very often and the answers are
/// public, so this does without the bounce buffer.
pub fn answer(thread: &Thread, number: u32) -> Option<Result> {
    let index = FUNCTIONS.iter().position(|(known, ..)| *known == number)?;
    let (function, sizes) = (settings().vdso.functions[index]?, FUNCTIONS[index].2);
    let [a, b, ..] = first_arguments(thread, if number == __NR_time { 1 } else { 2 });
    // Here alone the vDSO follows a null pointer.
    if number == __NR_clock_gettime && b == 0 {
        return None;
    }
    let mut outputs = [[0_u64; 2]; 2];
    let is_output = [sizes[0] != 0 && a != 0, sizes[1] != 0 && b != 0];
    let mut given = |at: usize, own| if is_output[at] { &raw mut outputs[at] as u64 } else { own };
    // SAFETY: each pointer is null or to enough room. `getcpu` ignores its third argument.
    let answer = unsafe { function(given(0, a), given(1, b), 0) };
    // The others return an `int`.
    let answer = if number == __NR_time { answer } else { i64::from(answer as i32) as u64 };
    Some(linux::decode(answer).and_then(|answer| {
        for (at, pointer) in [a, b].into_iter().enumerate().filter(|(at, _)| is_output[*at]) {
            access::write_bytes(pointer, &outputs[at].as_bytes()[..sizes[at]])?;
        }
        Ok(answer)
    }))
}
