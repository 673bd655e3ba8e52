//! Maps a hardened program or loader, as the kernel would have mapped the original.

use core::ffi::CStr;

use cfx_abi::layout::PAGE;
use linux_raw_sys::elf::{ET_DYN, Elf_Ehdr, Elf_Phdr, PF_R, PF_W, PF_X};
use linux_raw_sys::errno::ENOEXEC;
use linux_raw_sys::general::{
    MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_EXEC, PROT_NONE, PROT_READ, PROT_WRITE,
};

use crate::linux::{self, Errno, File, Result};
use crate::manifest::ModuleIndex;
use crate::memory::{Request, access};
use crate::modules::Loaded;
use crate::process::{PROCESS, Process};

pub struct Image {
    pub entry: u64,
    pub program_headers: u64,
    pub program_header_count: u64,
    pub code: Loaded,
}

pub fn load(path: &CStr, module: ModuleIndex) -> Result<Image> {
    let file = File::open(path)?;
    let header: Elf_Ehdr = linux::read_at(file.0, 0)?;
    let segments = || file.segments(&header);
    let (start, end, alignment) =
        segments().fold((u64::MAX, 0, PAGE), |(start, end, alignment), segment| {
            let first = segment.p_vaddr as u64 / PAGE * PAGE;
            let last = segment.p_vaddr.saturating_add(segment.p_memsz) as u64;
            (start.min(first), end.max(last), alignment.max(segment.p_align as u64))
        });
    let length = end.checked_sub(start).ok_or(Errno(ENOEXEC))?;

    let mut process = PROCESS.lock();
    let base =
        if header.e_type == ET_DYN { process.memory.find_room(length, alignment)? } else { start };
    process.map(&Request::anonymous(base, length, PROT_NONE, MAP_FIXED_NOREPLACE), module)?;
    let bias = base.wrapping_sub(start);
    let (mut code, mut program_headers) = (None, None);
    for segment in segments() {
        let address = bias.wrapping_add(segment.p_vaddr as u64);
        map_segment(&mut process, &segment, address, &file, module)?;
        code = code.or(process.modules.running_at(address).copied());
        if segment.p_offset == header.e_phoff {
            program_headers = Some(address);
        }
    }
    let (program_headers, first) = program_headers.zip(segments().next()).ok_or(Errno(ENOEXEC))?;
    super::headers::point_to(program_headers, &header, &first, bias)?;
    Ok(Image {
        entry: bias.wrapping_add(header.e_entry as u64),
        program_headers,
        program_header_count: header.e_phnum.into(),
        code: code.ok_or(Errno(ENOEXEC))?,
    })
}

fn map_segment(
    process: &mut Process,
    segment: &Elf_Phdr,
    address: u64,
    file: &File,
    module: ModuleIndex,
) -> Result<()> {
    let rights = [(PF_R, PROT_READ), (PF_W, PROT_WRITE), (PF_X, PROT_EXEC)];
    let protection =
        rights.iter().filter(|(flag, _)| segment.p_flags & flag != 0).map(|(_, right)| right).sum();
    let skipped = address % PAGE;
    let file_end = address + segment.p_filesz.min(segment.p_memsz) as u64;
    let memory_end = address + segment.p_memsz as u64;
    let mut zeros_start = address - skipped;
    if segment.p_filesz > 0 {
        let request = Request {
            address: address - skipped,
            length: skipped + file_end - address,
            protection,
            flags: MAP_PRIVATE | MAP_FIXED,
            descriptor: file.0,
            offset: (segment.p_offset as u64).wrapping_sub(skipped),
            masks: None,
        };
        process.map(&request, module)?;
        zeros_start = file_end.next_multiple_of(PAGE);
        if memory_end > file_end && protection & PROT_WRITE != 0 {
            access::write_bytes(
                file_end,
                &[0; PAGE as usize][..(zeros_start - file_end) as usize],
            )?;
        }
    }
    if memory_end > zeros_start {
        process.map(
            &Request::anonymous(zeros_start, memory_end - zeros_start, protection, MAP_FIXED),
            module,
        )?;
    }
    Ok(())
}
