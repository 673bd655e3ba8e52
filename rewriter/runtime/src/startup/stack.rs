//! The program's first stack: the kernel's, rebuilt inside the arena.

use core::ffi::CStr;

use linux_raw_sys::auxvec::{
    AT_BASE, AT_ENTRY, AT_EXECFN, AT_IGNORE, AT_MINSIGSTKSZ, AT_NULL, AT_PHDR, AT_PHNUM,
    AT_PLATFORM, AT_RANDOM, AT_SYSINFO_EHDR,
};

use super::load::Image;
use crate::linux::Result;
use crate::memory::access;
use crate::process::PROCESS;
use crate::signals::FRAME_GROWTH;
use crate::syscalls::Vdso;
use crate::title::Title;

pub struct KernelStack {
    /// The argument count, the arguments and the environment, each list ended by zero.
    vectors: &'static [u64],
    auxiliary: &'static [[u64; 2]],
}

impl KernelStack {
    /// # Safety
    /// `stack` must be the stack pointer that the kernel started the process with.
    pub unsafe fn parse(stack: *const u64) -> Self {
        // SAFETY: the kernel lays the stack out so, and the runtime does not write to it while this is in use.
        unsafe {
            let mut length = *stack as usize + 2;
            while *stack.add(length) != 0 {
                length += 1;
            }
            let vectors = core::slice::from_raw_parts(stack, length + 1);
            let pairs = vectors.as_ptr_range().end.cast::<[u64; 2]>();
            let count = (0..usize::MAX)
                .take_while(|index| (*pairs.add(*index))[0] != AT_NULL.into())
                .count();
            let auxiliary = core::slice::from_raw_parts(pairs, count + 1);
            Self { vectors, auxiliary }
        }
    }

    pub fn started_as(&self) -> &'static CStr {
        let entry = self.auxiliary.iter().find(|[key, _]| *key == AT_EXECFN.into());
        entry.map_or(c"", |[_, address]| self.string_at(*address))
    }

    pub fn vdso(&self) -> Vdso {
        let entry = self.auxiliary.iter().find(|[key, _]| *key == AT_SYSINFO_EHDR.into());
        // SAFETY: the address is the kernel's.
        let found =
            entry.filter(|[_, base]| *base != 0).and_then(|[_, base]| unsafe { Vdso::at(*base) });
        found.unwrap_or(Vdso::NONE)
    }

    /// The strings as far as they are adjacent. The program has them at `own`.
    fn title(&self, own: u64) -> Title {
        let shown = self.vectors[1];
        let length_of = |pointers: &[u64]| {
            let mut end = shown;
            for pointer in pointers.iter().filter(|pointer| **pointer != 0) {
                if *pointer == end {
                    end += self.string_at(end).count_bytes() as u64 + 1;
                } else {
                    break;
                }
            }
            (end - shown) as usize
        };
        let arguments_length = length_of(&self.vectors[1..][..self.vectors[0] as usize]);
        Title { shown, own, arguments_length, length: length_of(&self.vectors[1..]) }
    }

    fn string_at(&self, address: u64) -> &'static CStr {
        // SAFETY: callers pass only pointers from the vectors, which are to strings.
        unsafe { CStr::from_ptr(address as *const _) }
    }
}

/// Returns the stack pointer, and where the strings are.
pub fn build(
    kernel: &KernelStack,
    program: &Image,
    interpreter: Option<&Image>,
) -> Result<(u64, Title)> {
    let mut top = PROCESS.lock().map_stack()?;
    let mut push = |bytes: &[u8]| {
        top -= bytes.len() as u64;
        access::write_bytes(top, bytes).map(|()| top)
    };
    let started_as = push(kernel.started_as().to_bytes_with_nul())?;

    // Strings keep their order and stay adjacent, which programs that set their own title rely on.
    let strings = || {
        kernel.vectors[1..]
            .iter()
            .filter(|pointer| **pointer != 0)
            .map(|pointer| kernel.string_at(*pointer))
    };
    let mut next_string = started_as;
    for string in strings().rev() {
        next_string = push(string.to_bytes_with_nul())?;
    }
    let title = kernel.title(next_string);
    let platform = push(b"x86_64\0")?;
    let random = push(&[0; 16])?;

    let words = kernel.vectors.len() + 2 * kernel.auxiliary.len();
    let stack_pointer = (random - 8 * words as u64) / 16 * 16;
    let vectors = kernel.vectors.iter().enumerate().map(|(index, &word)| {
        if index == 0 || word == 0 {
            return word;
        }
        let length = kernel.string_at(word).count_bytes() as u64 + 1;
        next_string += length;
        next_string - length
    });
    let auxiliary = kernel.auxiliary.iter().flat_map(|&[key, value]| match key as u32 {
        AT_PHDR => [key, program.program_headers],
        AT_PHNUM => [key, program.program_header_count],
        AT_ENTRY => [key, program.entry],
        AT_BASE => [key, interpreter.map_or(0, |loader| loader.code.bias)],
        AT_EXECFN => [key, started_as],
        AT_PLATFORM => [key, platform],
        AT_RANDOM => [key, random],
        AT_MINSIGSTKSZ => [key, value + FRAME_GROWTH],
        // The vDSO is not translated, so the program must ask the runtime.
        AT_SYSINFO_EHDR => [AT_IGNORE.into(), 0],
        _ => [key, value],
    });
    for (word, address) in vectors.chain(auxiliary).zip((stack_pointer..).step_by(8)) {
        access::write(address, &word)?;
    }
    if let Some([_, bytes]) = kernel.auxiliary.iter().find(|[key, _]| *key == AT_RANDOM.into()) {
        // SAFETY: the kernel put 16 bytes there.
        access::write(random, unsafe { &*(*bytes as *const [u8; 16]) })?;
    }
    let end = stack_pointer + 8 * words as u64;
    PROCESS.lock().auxiliary_vector = end - size_of_val(kernel.auxiliary) as u64..end;
    Ok((stack_pointer, title))
}
