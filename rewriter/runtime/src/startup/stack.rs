//! The program's first stack: the kernel's, rebuilt inside the arena.

use core::ffi::CStr;
use core::ops::Range;

use linux_raw_sys::auxvec::{
    AT_BASE, AT_ENTRY, AT_EXECFN, AT_IGNORE, AT_MINSIGSTKSZ, AT_NULL, AT_PHDR, AT_PHNUM,
    AT_PLATFORM, AT_RANDOM, AT_SYSINFO_EHDR,
};

use super::load::Image;
use crate::linux::{self, Result};
use crate::memory::access;
use crate::process::PROCESS;
use crate::signals::FRAME_GROWTH;
use crate::sources::handover::{self, Slot};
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

    fn arguments(&self) -> &'static [u64] {
        &self.vectors[1..][..self.vectors[0] as usize]
    }

    pub fn argument(&self, position: usize) -> Option<&'static CStr> {
        self.arguments().get(position).map(|pointer| self.string_at(*pointer))
    }

    /// With the handover.
    pub fn environment(
        &self,
    ) -> impl DoubleEndedIterator<Item = &'static CStr> + ExactSizeIterator + Clone {
        self.variables().iter().map(|pointer| self.string_at(*pointer))
    }

    fn variables(&self) -> &'static [u64] {
        &self.vectors[self.arguments().len() + 2..self.vectors.len() - 1]
    }

    /// The strings that the program gets.
    fn strings(&self) -> impl DoubleEndedIterator<Item = (Slot, &'static CStr)> + Clone {
        let count = self.vectors[0];
        let arguments = self.arguments().iter().enumerate().map(move |(position, pointer)| {
            (Slot::ArgumentFromLast(count - 1 - position as u64), self.string_at(*pointer))
        });
        let variables =
            self.environment().enumerate().filter(|(_, string)| !handover::is_part(string));
        arguments
            .chain(variables.map(|(position, string)| (Slot::Variable(position as u64), string)))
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
        let length_of = |count: usize| {
            let mut end = shown;
            for (_, string) in self.strings().take(count) {
                if string.as_ptr() as u64 != end {
                    break;
                }
                end += string.count_bytes() as u64 + 1;
            }
            (end - shown) as usize
        };
        Title {
            shown,
            own,
            arguments_length: length_of(self.arguments().len()),
            length: length_of(usize::MAX),
        }
    }

    fn string_at(&self, address: u64) -> &'static CStr {
        // SAFETY: callers pass only pointers from the vectors, which are to strings.
        unsafe { linux::string_at(address as *const _) }
    }
}

/// Returns the stack pointer, and where the strings are.
pub fn build(
    kernel: &KernelStack,
    program: &Image,
    interpreter: Option<&Image>,
) -> Result<(u64, Title)> {
    let mut top = PROCESS.lock().map_stack()?;
    let mut push = |bytes: &[u8], secret: Range<usize>| {
        top -= bytes.len() as u64;
        access::write_bytes(top, &bytes[..secret.start])?;
        access::write_secret(top + secret.start as u64, &bytes[secret.clone()])?;
        access::write_bytes(top + secret.end as u64, &bytes[secret.end..]).map(|()| top)
    };
    let started_as = push(kernel.started_as().to_bytes_with_nul(), 0..0)?;

    // Strings keep their order and stay adjacent, which programs that set their own title rely on.
    let before_handover =
        kernel.environment().position(handover::is_part).unwrap_or(kernel.variables().len());
    let handed_over =
        kernel.variables()[before_handover..].iter().map(|pointer| kernel.string_at(*pointer));
    let mut next_string = started_as;
    for (slot, string) in kernel.strings().rev() {
        next_string = push(
            string.to_bytes_with_nul(),
            handover::secret_part(slot, string, handed_over.clone()),
        )?;
    }
    let title = kernel.title(next_string);
    let platform = push(b"x86_64\0", 0..0)?;
    // These seed the stack's canary and the pointer guard. As secrets, they would put masks in every frame.
    let random = push(&[0; 16], 0..0)?;

    let count = kernel.arguments().len();
    let words = kernel.strings().count() + 3 + 2 * kernel.auxiliary.len();
    let stack_pointer = (random - 8 * words as u64) / 16 * 16;
    let pointers = kernel.strings().scan(next_string, |next, (_, string)| {
        Some(core::mem::replace(next, *next + string.count_bytes() as u64 + 1))
    });
    let vectors = [count as u64].into_iter().chain(pointers.clone().take(count)).chain([0]);
    let vectors = vectors.chain(pointers.skip(count)).chain([0]);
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
    title.has_changed();
    let end = stack_pointer + 8 * words as u64;
    PROCESS.lock().auxiliary_vector = end - size_of_val(kernel.auxiliary) as u64..end;
    Ok((stack_pointer, title))
}
