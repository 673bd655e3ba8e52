//! Keeps a mapped file's ELF header true to where its program headers are.
//!
//! A loader finds its own at its ELF header plus `e_phoff`. The rewriter pads the file so that this
//! holds, but `strip` takes the padding out.

use core::mem::offset_of;

use cfx_abi::layout::PAGE;
use linux_raw_sys::elf::{Elf_Ehdr, Elf_Phdr, PF_W};
use linux_raw_sys::general::{PROT_READ, PROT_WRITE};

use crate::linux::Result;

/// `first` is the file's first segment, mapped with this `bias`.
pub fn point_to(
    program_headers: u64,
    header: &Elf_Ehdr,
    first: &Elf_Phdr,
    bias: u64,
) -> Result<()> {
    let address = bias.wrapping_add(first.p_vaddr as u64);
    let distance = program_headers.wrapping_sub(address);
    let holds_header = first.p_offset == 0 && first.p_filesz >= size_of::<Elf_Ehdr>();
    if !holds_header || distance == header.e_phoff as u64 {
        return Ok(());
    }
    let protection = if first.p_flags & PF_W == 0 { PROT_READ } else { PROT_READ | PROT_WRITE };
    // SAFETY: the page is a private mapping of the file, which nothing has read yet. It has no masks.
    unsafe {
        syscall!(__NR_mprotect, address, PAGE, PROT_READ | PROT_WRITE)?;
        ((address + offset_of!(Elf_Ehdr, e_phoff) as u64) as *mut u64).write(distance);
        syscall!(__NR_mprotect, address, PAGE, protection).map(drop)
    }
}
