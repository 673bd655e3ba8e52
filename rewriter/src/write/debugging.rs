//! The sections of a hardened file: the original's loaded ones, the new ones, and what debuggers read.

use goblin::elf::SectionHeader;
use goblin::elf::section_header::{SHT_PROGBITS, SHT_STRTAB, SHT_SYMTAB};

use super::sections::{SectionTable, is_loaded, kind, set_sections};
use super::symbols::{SYMBOL_SIZE, SymbolTable};
use crate::Error;
use crate::program::Program;
use crate::read::module::Module;
use crate::write::translation::Translation;
use crate::write::unwind;

const BUILD_ID: &str = ".note.gnu.build-id";

/// `added` are the new loaded sections, the translated code first.
pub fn append(
    file: &mut Vec<u8>,
    added: Vec<(&str, SectionHeader)>,
    program: &Program<'_>,
    translation: &Translation,
) -> Result<(), Error> {
    let Some(mut table) = originals(program.module) else {
        // With sections for the new parts alone, `strip` would drop all else. With none it does nothing.
        set_sections(file, 0, 0);
        return Ok(());
    };
    let symbols = SymbolTable::of(program, translation, table.next_index());
    added.into_iter().for_each(|(name, header)| table.add(name, header));
    table.append(
        file,
        ".debug_frame",
        kind(SHT_PROGBITS, 0, 8),
        &unwind::describe(program, translation)?,
    );
    let header = SectionHeader {
        sh_link: table.next_index() as u32 + 1,
        sh_info: symbols.local_count as u32,
        sh_entsize: SYMBOL_SIZE as u64,
        ..kind(SHT_SYMTAB, 0, 8)
    };
    table.append(file, ".symtab", header, &symbols.symbols);
    table.append(file, ".strtab", kind(SHT_STRTAB, 0, 1), &symbols.names);
    table.write(file);
    Ok(())
}

/// The loaded sections keep their numbers, which symbols refer to. Debugging information is dropped: it
/// describes code that no longer runs. That still counts as code, since return addresses lead there.
fn originals(module: &Module<'_>) -> Option<SectionTable> {
    let all = &module.elf.section_headers;
    let names = all.get(usize::from(module.elf.header.e_shstrndx))?;
    let names = module.file.get(names.file_range()?)?;
    let kept = |section: &SectionHeader| {
        let keeps_link = all.get(section.sh_link as usize).is_some_and(is_loaded);
        let header = SectionHeader {
            sh_link: if keeps_link { section.sh_link } else { 0 },
            ..section.clone()
        };
        match module.name_of(section) {
            _ if !is_loaded(section) => SectionHeader::default(),
            // As a note, it would lead debuggers to the original's separate debugging information.
            Some(BUILD_ID) => SectionHeader { sh_type: SHT_PROGBITS, ..header },
            _ => header,
        }
    };
    let loaded = &all[..=all.iter().rposition(is_loaded)?];
    let mut table = SectionTable::new(loaded.iter().map(kept).collect(), names);
    for (index, section) in loaded.iter().enumerate() {
        if let Some(name @ (".eh_frame" | ".eh_frame_hdr" | BUILD_ID)) = module.name_of(section) {
            table.rename(index, &format!(".cfx.original{name}"));
        }
    }
    Some(table)
}
