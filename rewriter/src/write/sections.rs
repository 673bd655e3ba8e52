//! Writes headers. Loaders need no sections, but `strip` keeps only what one covers, and debuggers go
//! by them.

use goblin::elf::section_header::{SHF_ALLOC, SHT_STRTAB};
use goblin::elf::{ProgramHeader, SectionHeader};
use goblin::elf64::section_header::SIZEOF_SHDR;

const PHOFF_FIELD: usize = 32;
const SHOFF_FIELD: usize = 40;
const PHNUM_FIELD: usize = 56;
/// `e_shentsize`, `e_shnum` and `e_shstrndx`.
const SECTION_FIELDS: usize = 58;

pub struct SectionTable {
    headers: Vec<SectionHeader>,
    names: Vec<u8>,
}

impl SectionTable {
    /// `names` is the table that the `headers` refer to.
    pub fn new(headers: Vec<SectionHeader>, names: &[u8]) -> Self {
        Self { headers, names: [names, &[0]].concat() }
    }

    pub fn next_index(&self) -> usize {
        self.headers.len()
    }

    pub fn rename(&mut self, index: usize, name: &str) {
        self.headers[index].sh_name = self.names.len();
        self.names.extend(name.bytes().chain([0]));
    }

    /// Leaves an unused header, so that the others keep their numbers.
    pub fn clear(&mut self, index: usize) {
        self.headers[index] = SectionHeader::default();
    }

    pub fn add(&mut self, name: &str, header: SectionHeader) {
        self.headers.push(header);
        self.rename(self.headers.len() - 1, name);
    }

    /// Appends `content` to `file` as a section that is not loaded.
    pub fn append(&mut self, file: &mut Vec<u8>, name: &str, kind: SectionHeader, content: &[u8]) {
        let sh_offset = file.len().next_multiple_of(8);
        file.resize(sh_offset, 0);
        file.extend(content);
        let (sh_offset, sh_size) = (sh_offset as u64, content.len() as u64);
        self.add(name, SectionHeader { sh_offset, sh_size, ..kind });
    }

    /// Appends the table to `file`, and points the ELF header to it.
    pub fn write(mut self, file: &mut Vec<u8>) {
        const OWN_NAME: &str = ".shstrtab";
        let names = [&self.names, OWN_NAME.as_bytes(), &[0]].concat();
        self.append(file, OWN_NAME, kind(SHT_STRTAB, 0, 1), &names);
        let start = file.len().next_multiple_of(8);
        file.resize(start, 0);
        file.extend(self.headers.iter().flat_map(section_bytes));
        set_sections(file, start, self.headers.len());
    }
}

pub fn kind(sh_type: u32, flags: u32, sh_addralign: u64) -> SectionHeader {
    SectionHeader { sh_type, sh_flags: flags.into(), sh_addralign, ..SectionHeader::default() }
}

pub fn is_loaded(section: &SectionHeader) -> bool {
    section.sh_flags & u64::from(SHF_ALLOC) != 0
}

/// The last of the `count` sections holds their names.
pub fn set_sections(file: &mut [u8], offset: usize, count: usize) {
    file[SHOFF_FIELD..][..8].copy_from_slice(&(offset as u64).to_le_bytes());
    let fields = [SIZEOF_SHDR, count, count.saturating_sub(1)].map(|it| (it as u16).to_le_bytes());
    file[SECTION_FIELDS..][..6].copy_from_slice(fields.as_flattened());
}

pub fn set_segments(file: &mut [u8], offset: u64, count: usize) {
    file[PHOFF_FIELD..][..8].copy_from_slice(&offset.to_le_bytes());
    file[PHNUM_FIELD..][..2].copy_from_slice(&(count as u16).to_le_bytes());
}

pub fn segment_bytes(segment: &ProgramHeader) -> impl Iterator<Item = u8> + use<> {
    let ProgramHeader { p_offset, p_vaddr, p_paddr, p_filesz, p_memsz, p_align, .. } = *segment;
    let kind = pair(segment.p_type, segment.p_flags);
    [kind, p_offset, p_vaddr, p_paddr, p_filesz, p_memsz, p_align]
        .into_iter()
        .flat_map(u64::to_le_bytes)
}

fn section_bytes(section: &SectionHeader) -> impl Iterator<Item = u8> + use<> {
    let SectionHeader { sh_flags, sh_addr, sh_offset, sh_size, sh_addralign, sh_entsize, .. } =
        *section;
    let kind = pair(section.sh_name as u32, section.sh_type);
    let links = pair(section.sh_link, section.sh_info);
    [kind, sh_flags, sh_addr, sh_offset, sh_size, links, sh_addralign, sh_entsize]
        .into_iter()
        .flat_map(u64::to_le_bytes)
}

fn pair(first: u32, second: u32) -> u64 {
    u64::from(second) << 32 | u64::from(first)
}
