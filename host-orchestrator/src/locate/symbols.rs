//! Names the function at an original address.

use std::ffi::CStr;
use std::path::{Path, PathBuf};

use goblin::elf::Elf;
use goblin::elf::note::NT_GNU_BUILD_ID;
use goblin::elf::sym::{STT_FUNC, STT_GNU_IFUNC};

use super::places::hexadecimal;
use crate::pipeline::root::Root;

const DEBUG_FOLDER: &str = "/usr/lib/debug";

/// A name, and the distance from its address.
pub type Symbol = (String, u64);

pub struct Sources<'a> {
    pub root: &'a Root,
    /// Has the original's symbols and build ID, unless it was stripped.
    pub hardened: &'a [u8],
    /// `None` if it is gone or has changed.
    pub original: Option<(&'a Path, &'a [u8])>,
}

impl Sources<'_> {
    pub fn name(&self, address: u64) -> Option<Symbol> {
        let in_file = |bytes: &[u8]| containing(bytes, address);
        (self.original.and_then(|(_, bytes)| in_file(bytes)))
            .or_else(|| in_file(self.hardened))
            .or_else(|| in_file(&self.by_build_id()?))
            .or_else(|| in_file(&self.by_debug_link()?))
    }

    /// What gdb calls a function that has no name: `sub_` and its original address.
    pub fn made_up_name(&self, translated: u64, original: u64) -> Option<Symbol> {
        let (name, _) = containing(self.hardened, translated)?;
        let name = name.strip_suffix(".cold").unwrap_or(&name);
        Some((name.into(), original.checked_sub(hexadecimal(name.strip_prefix("sub_")?)?)?))
    }

    /// An image seldom holds debugging information, but this machine may have the same build's.
    fn by_build_id(&self) -> Option<Vec<u8>> {
        let elf = Elf::parse(self.hardened).ok()?;
        let mut notes = elf.iter_note_headers(self.hardened)?.map_while(Result::ok);
        let id = notes.find(|note| note.name == "GNU" && note.n_type == NT_GNU_BUILD_ID)?.desc;
        let (first, rest) = id.split_first()?;
        let path = format!("{DEBUG_FOLDER}/.build-id/{first:02x}/{}.debug", hex::encode(rest));
        let here = Root::new(Path::new("/"), Path::new("/"));
        [self.root, &here].into_iter().find_map(|root| root.read(Path::new(&path)).ok())
    }

    /// `.gnu_debuglink` holds a file's name and checksum.
    fn by_debug_link(&self) -> Option<Vec<u8>> {
        let (path, bytes) = self.original?;
        let elf = Elf::parse(bytes).ok()?;
        let is_link = |name| elf.shdr_strtab.get_at(name) == Some(".gnu_debuglink");
        let section = elf.section_headers.iter().find(|section| is_link(section.sh_name))?;
        let (name, checksum) = bytes.get(section.file_range()?)?.split_last_chunk()?;
        let name = CStr::from_bytes_until_nul(name).ok()?.to_str().ok()?;
        let home = path.parent()?;
        let mirrored = PathBuf::from(DEBUG_FOLDER).join(home.strip_prefix("/").ok()?);
        let folders = [home.into(), home.join(".debug"), mirrored].into_iter();
        folders.filter_map(|folder| self.root.read(&folder.join(name)).ok()).find(|file| {
            let mut sum = flate2::Crc::new();
            sum.update(file);
            sum.sum() == u32::from_le_bytes(*checksum)
        })
    }
}

/// The innermost function of an ELF file that holds `address`, by the plainest of its names.
pub fn containing(file: &[u8], address: u64) -> Option<Symbol> {
    let elf = Elf::parse(file).ok()?;
    let tables = [(&elf.syms, &elf.strtab), (&elf.dynsyms, &elf.dynstrtab)].into_iter();
    let all = tables.flat_map(|(symbols, names)| symbols.iter().map(move |it| (it, names)));
    let holding = all.filter_map(|(symbol, names)| {
        let is_function =
            matches!(symbol.st_type(), STT_FUNC | STT_GNU_IFUNC) && symbol.st_shndx != 0;
        let offset =
            address.checked_sub(symbol.st_value).filter(|it| *it < symbol.st_size.max(1))?;
        Some((names.get_at(symbol.st_name).filter(|_| is_function)?, offset))
    });
    let (name, offset) = holding.min_by_key(|(name, offset)| (*offset, name.len(), *name))?;
    Some((name.into(), offset))
}
