//! Has the loader bind a module's symbols at once. A linearized run cannot do that on a first call.

use goblin::elf::Elf;
use goblin::elf::dynamic::{DF_1_NOW, DF_1_PIE, DT_FLAGS_1, DT_NULL};
use goblin::elf::header::ET_EXEC;
use goblin::elf::program_header::PT_DYNAMIC;
use goblin::elf::sym::{STB_WEAK, Sym};

const TAG_SIZE: usize = 16;

/// `file` starts as the one that `elf` describes. It is left alone if it has no room for the flag, or if
/// it may name a function that is missing and never called.
pub fn bind_at_once(elf: &Elf<'_>, file: &mut [u8]) -> Option<()> {
    let dynamic = elf.dynamic.as_ref().filter(|_| !elf.libraries.is_empty())?;
    let is_program = elf.header.e_type == ET_EXEC || dynamic.info.flags_1 & DF_1_PIE != 0;
    let is_sure = |number: usize| {
        let version = elf.versym.as_ref().and_then(|versions| versions.get_at(number));
        // A linker has found each of a program's symbols, unless it is weak.
        let is_found = |it: Sym| it.st_shndx != 0 || is_program && it.st_bind() != STB_WEAK;
        version.is_some_and(|version| !version.is_local() && !version.is_global())
            || elf.dynsyms.get(number).is_some_and(is_found)
    };
    if !elf.pltrelocs.iter().all(|it| it.r_sym == 0 || is_sure(it.r_sym)) {
        return None;
    }
    let segment = elf.program_headers.iter().find(|segment| segment.p_type == PT_DYNAMIC)?;
    let tags = file.get_mut(segment.file_range())?.as_chunks_mut::<TAG_SIZE>().0;
    let position = dynamic.dyns.iter().position(|it| matches!(it.d_tag, DT_FLAGS_1 | DT_NULL))?;
    // A new tag takes the terminator's place, so a spare one has to follow.
    let has_room = dynamic.dyns[position].d_tag == DT_FLAGS_1
        || tags.get(position + 1).is_some_and(|next| *next == [0; TAG_SIZE]);
    let (name, value) = tags.get_mut(position).filter(|_| has_room)?.split_at_mut(TAG_SIZE / 2);
    name.copy_from_slice(&DT_FLAGS_1.to_le_bytes());
    value.copy_from_slice(&(dynamic.info.flags_1 | DF_1_NOW).to_le_bytes());
    Some(())
}
