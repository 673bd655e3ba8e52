//! The vDSO is not translated, so the program does not see it. The runtime calls it in place of the kernel.

use core::ffi::CStr;
use core::ops::Range;

use linux_raw_sys::elf::{
    DT_HASH, DT_NULL, DT_STRTAB, DT_SYMTAB, Elf_Ehdr, Elf_Phdr, Elf_Sym, PT_DYNAMIC, PT_LOAD,
};
use linux_raw_sys::general::{
    __NR_clock_getres, __NR_clock_gettime, __NR_getcpu, __NR_gettimeofday, __NR_time,
};

use crate::linux::{self, Arguments, Result};
use crate::process::settings;

const FUNCTIONS: [(u32, &CStr); 5] = [
    (__NR_clock_gettime, c"__vdso_clock_gettime"),
    (__NR_gettimeofday, c"__vdso_gettimeofday"),
    (__NR_time, c"__vdso_time"),
    (__NR_clock_getres, c"__vdso_clock_getres"),
    (__NR_getcpu, c"__vdso_getcpu"),
];

type Function = unsafe extern "C" fn(u64, u64, u64) -> u64;

pub struct Vdso {
    pub code: Range<u64>,
    functions: [Option<Function>; FUNCTIONS.len()],
}

impl Vdso {
    pub const NONE: Self = Self { code: 0..0, functions: [None; FUNCTIONS.len()] };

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
            let functions = FUNCTIONS.map(|(_, name)| {
                let symbol = symbols.iter().find(|symbol| name_of(symbol) == name)?;
                Some(core::mem::transmute::<u64, Function>(
                    bias.wrapping_add(symbol.st_value as u64),
                ))
            });
            Some(Self { code: base..base + load.p_memsz as u64, functions })
        }
    }
}

/// `None` for a call that the kernel has to answer.
///
/// # Safety
/// As for [`linux::call`].
pub unsafe fn call(number: u32, &[a, b, c, ..]: &Arguments) -> Option<Result> {
    let index = FUNCTIONS.iter().position(|(known, _)| *known == number)?;
    // Here alone the vDSO follows a null pointer.
    let is_sound = number != __NR_clock_gettime || b != 0;
    let function = settings().vdso.functions[index].filter(|_| is_sound)?;
    // SAFETY: the function takes the call's arguments, for which the caller vouches.
    let answer = unsafe { function(a, b, c) };
    // The others return an `int`.
    Some(linux::decode(if number == __NR_time { answer } else { i64::from(answer as i32) as u64 }))
}
