//! What the loader needs in order to load a file.

use std::path::PathBuf;

use goblin::elf::Elf;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Linkage {
    pub interpreter: Option<PathBuf>,
    pub soname: Option<String>,
    pub needed: Vec<String>,
    /// One folder each, with `$ORIGIN` left as written.
    pub rpath: Vec<String>,
    pub runpath: Vec<String>,
}

impl Linkage {
    pub(crate) fn of(elf: &Elf<'_>) -> Self {
        let folders = |lists: &[&str]| {
            lists.iter().flat_map(|list| list.split(':')).map(String::from).collect()
        };
        Self {
            interpreter: elf.interpreter.map(PathBuf::from),
            soname: elf.soname.map(String::from),
            needed: elf.libraries.iter().copied().map(String::from).collect(),
            rpath: folders(&elf.rpaths),
            runpath: folders(&elf.runpaths),
        }
    }
}
