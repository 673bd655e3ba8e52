//! Finds the separate file that holds a stripped module's symbols and debugging information.

use std::ffi::CStr;
use std::path::{Path, PathBuf};

use goblin::elf::note::NT_GNU_BUILD_ID;
use goblin::elf::{Elf, SectionHeader};

use crate::system::root::Root;

const DEBUG_FOLDER: &str = "/usr/lib/debug";

/// An image seldom holds debugging information, but this machine may have the same build's.
pub fn by_build_id(root: &Root, module: &[u8]) -> Option<Vec<u8>> {
    let (first, rest) = build_id(module)?.split_first()?;
    let path = format!("{DEBUG_FOLDER}/.build-id/{first:02x}/{}.debug", hex::encode(rest));
    here_or_there(root, Path::new(&path)).next()
}

/// `.gnu_debuglink` holds a file's name and checksum.
pub fn by_debug_link(root: &Root, path: &Path, module: &[u8]) -> Option<Vec<u8>> {
    let link = section(&Elf::parse(module).ok()?, ".gnu_debuglink")?.file_range()?;
    let (name, checksum) = module.get(link)?.split_last_chunk()?;
    let name = CStr::from_bytes_until_nul(name).ok()?.to_str().ok()?;
    let home = path.parent()?;
    let mirrored = PathBuf::from(DEBUG_FOLDER).join(home.strip_prefix("/").ok()?);
    let folders = [home.into(), home.join(".debug"), mirrored].into_iter();
    folders.filter_map(|folder| root.read(&folder.join(name)).ok()).find(|file| {
        let mut sum = flate2::Crc::new();
        sum.update(file);
        sum.sum() == u32::from_le_bytes(*checksum)
    })
}

/// The file into which `dwz` has moved what several debug files share. `.gnu_debugaltlink` holds its
/// path and build ID.
pub fn supplement(root: &Root, debug_file: &[u8]) -> Option<Vec<u8>> {
    let link = section(&Elf::parse(debug_file).ok()?, ".gnu_debugaltlink")?.file_range()?;
    let link = debug_file.get(link)?;
    let path = CStr::from_bytes_until_nul(link).ok()?.to_str().ok()?;
    let id = link.get(path.len() + 1..);
    here_or_there(root, Path::new(path)).find(|file| build_id(file) == id)
}

pub(super) fn section<'a>(elf: &'a Elf, name: &str) -> Option<&'a SectionHeader> {
    elf.section_headers.iter().find(|it| elf.shdr_strtab.get_at(it.sh_name) == Some(name))
}

fn build_id(file: &[u8]) -> Option<&[u8]> {
    let elf = Elf::parse(file).ok()?;
    let notes = elf.iter_note_headers(file).or_else(|| elf.iter_note_sections(file, None))?;
    let mut notes = notes.map_while(Result::ok);
    Some(notes.find(|note| note.name == "GNU" && note.n_type == NT_GNU_BUILD_ID)?.desc)
}

fn here_or_there(root: &Root, path: &Path) -> impl Iterator<Item = Vec<u8>> {
    let here = Root::new(Path::new("/"), Path::new("/"));
    [root.clone(), here].into_iter().filter_map(move |root| root.read(path).ok())
}
