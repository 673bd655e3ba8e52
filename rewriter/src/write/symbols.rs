//! Names translated code for debuggers and profilers.
//!
//! The baseline of a function and each optimized version get its names, or `sub_ADDRESS` if the original has none.
//! These start past the guards that some callers skip, so that a breakpoint sees every call. The guards get the first
//! name with `.entry`, and all other fragments with `.cold`.

use std::ops::Range;

use goblin::elf::section_header::SHN_LORESERVE;
use goblin::elf::sym::{STB_LOCAL, STT_FUNC, STT_GNU_IFUNC};
use goblin::elf::{SectionHeader, Sym};

use super::sections::is_loaded;
use crate::program::Program;
use crate::read::module::Module;
use crate::write::fragments::{self, Fragment};
use crate::write::translation::Translation;

/// Names may overlap in a file, so copying them could take far more room than they do.
const LONGEST_NAME: usize = 2048;

/// The name of each routine that translated code shares.
const ROUTINE: &str = "cfx_routine";

pub struct SymbolTable {
    pub symbols: Vec<u8>,
    pub names: Vec<u8>,
    pub local_count: usize,
}

struct Named<'a> {
    code: Range<u64>,
    name: &'a str,
}

impl SymbolTable {
    /// The translated code is in section `text`. The original's symbols keep their values.
    pub fn of(program: &Program<'_>, translation: &Translation, text: usize) -> Self {
        let module = program.module;
        let mut table = Self { symbols: Vec::new(), names: vec![0], local_count: 0 };
        table.add(Sym::default(), "");
        table.add_originals(module, true);

        let symbol = |code: &Range<u64>| Sym {
            st_info: STB_LOCAL << 4 | STT_FUNC,
            st_shndx: text,
            st_value: code.start,
            st_size: code.end - code.start,
            ..Sym::default()
        };
        translation.routines.iter().for_each(|(code, _)| table.add(symbol(code), ROUTINE));
        let named = named_functions(module);
        let bounds = bounds(program, &named);
        for fragments in
            fragments::by_part(translation, &bounds).chunk_by(|one, next| one.part == next.part)
        {
            let start = bounds[fragments[0].part];
            let own = named[named.partition_point(|it| it.code.start < start)..].iter();
            let mut names: Vec<&str> =
                own.take_while(|it| it.code.start == start).map(|it| it.name).collect();
            let made_up = format!("sub_{start:x}");
            if names.is_empty() {
                names.push(&made_up);
            }
            // Return addresses lead there. With a table of its own, gdb reads no dynamic symbols.
            let original = start..bounds[fragments[0].part + 1];
            let holds = |it: &SectionHeader| {
                is_loaded(it) && it.is_executable() && it.vm_range().contains(&(start as usize))
            };
            if let Some(st_shndx) = module.elf.section_headers.iter().position(holds) {
                let symbol = Sym { st_shndx, ..symbol(&original) };
                names.iter().rev().for_each(|name| table.add(symbol, name));
            }
            let (mut usual, mut guards, mut rare) = (Vec::new(), Vec::new(), Vec::new());
            for Fragment { code, .. } in fragments {
                let [first, end] = [code.start, code.end]
                    .map(|at| translation.heads.partition_point(|it| *it < at));
                let heads = &translation.heads[first..end];
                let ends = heads.iter().skip(1).chain([&code.end]);
                usual.extend(heads.iter().zip(ends).map(|(head, end)| *head..*end));
                match heads.first() {
                    Some(head) => guards.extend((code.start < *head).then_some(code.start..*head)),
                    None if *code == fragments[0].code => usual.push(code.clone()),
                    None => rare.push(code.clone()),
                }
            }
            // Of several names for one address, gdb shows the last.
            for code in &usual {
                names.iter().rev().for_each(|name| table.add(symbol(code), name));
            }
            for (suffix, codes) in [("entry", guards), ("cold", rare)] {
                if !codes.is_empty() {
                    let st_name = table.name(&format!("{}.{suffix}", names[0]));
                    let others = codes.iter().map(|code| Sym { st_name, ..symbol(code) });
                    table.symbols.extend(others.flat_map(symbol_bytes));
                }
            }
        }
        table.local_count = table.symbols.len() / SYMBOL_SIZE;
        table.add_originals(module, false);
        table
    }

    fn add_originals(&mut self, module: &Module<'_>, local: bool) {
        let sections: &[SectionHeader] = &module.elf.section_headers;
        let is_kept =
            |index| index >= SHN_LORESERVE as usize || sections.get(index).is_some_and(is_loaded);
        for symbol in module.elf.syms.iter().filter(|it| (it.st_bind() == STB_LOCAL) == local) {
            if let Some(name) = usable(module.elf.strtab.get_at(symbol.st_name))
                && is_kept(symbol.st_shndx)
            {
                self.add(symbol, name);
            }
        }
    }

    fn add(&mut self, symbol: Sym, name: &str) {
        let st_name = if name.is_empty() { 0 } else { self.name(name) };
        self.symbols.extend(symbol_bytes(Sym { st_name, ..symbol }));
    }

    fn name(&mut self, name: &str) -> usize {
        self.names.extend(name.bytes().chain([0]));
        self.names.len() - name.len() - 1
    }
}

pub const SYMBOL_SIZE: usize = 24;

pub fn symbol_bytes(symbol: Sym) -> impl Iterator<Item = u8> {
    let Sym { st_name, st_info, st_other, st_shndx, st_value, st_size } = symbol;
    let kind = u64::from(st_info) | u64::from(st_other) << 8 | (st_shndx as u64) << 16;
    [kind << 32 | st_name as u64, st_value, st_size].into_iter().flat_map(u64::to_le_bytes)
}

fn usable(name: Option<&str>) -> Option<&str> {
    name.filter(|name| (1..=LONGEST_NAME).contains(&name.len()))
}

/// By address, and at one address the plainest name first: `read` before `__read`.
fn named_functions<'a>(module: &Module<'a>) -> Vec<Named<'a>> {
    let functions =
        module.symbols().filter(|(it, _)| matches!(it.st_type(), STT_FUNC | STT_GNU_IFUNC));
    let defined = functions.filter(|(symbol, _)| symbol.st_shndx != 0);
    let mut named: Vec<_> = defined
        .filter_map(|(symbol, name)| {
            let code = symbol.st_value..symbol.st_value.saturating_add(symbol.st_size);
            Some(Named { code, name: usable(Some(name))? })
        })
        .collect();
    named.sort_by_key(|it| (it.code.start, it.name.len(), it.name));
    named.dedup_by_key(|it| (it.code.start, it.name));
    named
}

/// Where each symbol starts, and the end of the code. A function that is only inferred does not split
/// one that has a name or an unwind entry.
fn bounds(program: &Program<'_>, named: &[Named<'_>]) -> Vec<u64> {
    let is_in_named = |address: &u64| {
        let before = &named[..named.partition_point(|it| it.code.start <= *address)];
        before.last().is_some_and(|it| it.code.contains(address))
    };
    let called = program.functions.starts().iter().filter(|start| !program.unwind.covers(**start));
    let inferred = program.unwind.starts().chain(called.copied()).filter(|it| !is_in_named(it));
    let span = program.module.code_span();
    let starts = named.iter().map(|it| it.code.start).chain(inferred);
    let mut bounds: Vec<u64> =
        starts.filter(|start| span.contains(start)).chain([span.start, span.end]).collect();
    bounds.sort_unstable();
    bounds.dedup();
    bounds
}
