//! What a process has mapped, from `/proc` or from its core file.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::header::{EM_X86_64, ET_CORE};
use goblin::elf::note::{NT_FILE, NT_PRSTATUS};
use goblin::elf::program_header::PT_NOTE;
use goblin::elf::{Elf, ProgramHeader};
use goblin::elf64::header::SIZEOF_EHDR;
use goblin::elf64::program_header::SIZEOF_PHDR;

use super::Error;
use super::places::{Mapping, hexadecimal};

/// A thread's notes take about 12 KB, so this is room for 20,000.
const MOST_NOTE_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub struct Process {
    pub mappings: Vec<Mapping>,
    /// Known only from a core file.
    pub threads: Vec<Thread>,
}

pub struct Thread {
    pub id: u32,
    pub instruction_pointer: u64,
    pub r13: u64,
    pub is_in_system_call: bool,
}

impl Process {
    pub fn running(pid: u32) -> Result<Self, Error> {
        let path = PathBuf::from(format!("/proc/{pid}/maps"));
        let maps = fs::read(&path).map_err(|cause| Error::Read { path, cause })?;
        let mapping = |line: &str| {
            let mut fields = line.splitn(6, ' ');
            let (start, end) = fields.next()?.split_once('-')?;
            let offset = hexadecimal(fields.nth(1)?);
            let file = fields.nth(2)?.trim_start().into();
            Some(Mapping { addresses: hexadecimal(start)?..hexadecimal(end)?, offset, file })
        };
        let mappings = String::from_utf8_lossy(&maps).lines().filter_map(mapping).collect();
        Ok(Self { mappings, threads: Vec::new() })
    }

    /// Reads only the notes: the rest of a core file may be larger than memory.
    pub fn of_core(path: &Path) -> Result<Self, Error> {
        let unreadable = |cause| Error::Read { path: path.into(), cause };
        // Opening a pipe could block.
        let is_file = fs::metadata(path).map_err(unreadable)?.is_file();
        let file = is_file.then(|| File::open(path)).transpose().map_err(unreadable)?;
        let process = file.and_then(|file| Self::of_notes(&notes(&file)?));
        process.filter(|it| !it.threads.is_empty()).ok_or_else(|| Error::NotCore(path.into()))
    }

    fn of_notes(mut notes: &[u8]) -> Option<Self> {
        let mut process = Self::default();
        while let Some((header, rest)) = notes.split_first_chunk::<12>() {
            let [name_size, size, kind] =
                [0, 1, 2].map(|field| u32::from_le_bytes(header.as_chunks().0[field]));
            let (name, rest) = rest.split_at_checked((name_size as usize).next_multiple_of(4))?;
            let content;
            (content, notes) = rest.split_at_checked((size as usize).next_multiple_of(4))?;
            match kind {
                _ if !name.starts_with(b"CORE\0") => {}
                NT_PRSTATUS => process.threads.push(thread(content)?),
                NT_FILE => process.mappings = mapped_files(content)?,
                _ => {}
            }
        }
        Some(process)
    }
}

fn notes(core: &File) -> Option<Vec<u8>> {
    let read = |offset: u64, size: u64| {
        let mut bytes = vec![0; usize::try_from(size).ok().filter(|_| size <= MOST_NOTE_BYTES)?];
        core.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    };
    let header = Elf::parse_header(&read(0, SIZEOF_EHDR as u64)?).ok();
    let header = header.filter(|it| it.e_type == ET_CORE && it.e_machine == EM_X86_64)?;
    let count = usize::from(header.e_phnum);
    let table = read(header.e_phoff, (count * SIZEOF_PHDR) as u64)?;
    let segments = ProgramHeader::parse(&table, 0, count, Ctx::new(Container::Big, Endian::Little));
    let notes = segments.ok()?.into_iter().find(|segment| segment.p_type == PT_NOTE)?;
    read(notes.p_offset, notes.p_filesz)
}

fn word(bytes: &[u8], index: usize) -> Option<u64> {
    bytes.as_chunks().0.get(index).copied().map(u64::from_le_bytes)
}

/// From a `struct elf_prstatus`.
fn thread(status: &[u8]) -> Option<Thread> {
    const ID: usize = 4;
    const REGISTERS: usize = 14;
    let [r13, call_number, instruction_pointer] =
        [2, 15, 16].map(|it| word(status, REGISTERS + it));
    Some(Thread {
        id: word(status, ID)? as u32,
        instruction_pointer: instruction_pointer?,
        r13: r13?,
        is_in_system_call: call_number? != u64::MAX,
    })
}

/// A count and a page size, three words for each mapping, and then their paths.
fn mapped_files(note: &[u8]) -> Option<Vec<Mapping>> {
    let (count, page) = (usize::try_from(word(note, 0)?).ok()?, word(note, 1)?);
    let (rows, paths) = note.get(16..)?.split_at_checked(count.checked_mul(24)?)?;
    let mapping = |(row, path): (&[u8], &[u8])| {
        let (addresses, offset) = (word(row, 0)?..word(row, 1)?, word(row, 2)?.checked_mul(page));
        Some(Mapping { addresses, offset, file: String::from_utf8_lossy(path).into() })
    };
    rows.chunks(24).zip(paths.split(|byte| *byte == 0)).map(mapping).collect()
}
