//! What the loader needs in order to load a file.

use std::path::PathBuf;

use goblin::elf::Elf;

use crate::Error;

/// Each library may be looked for in each folder. Real files name fewer than 300 of either.
const MOST_NAMES: usize = 1024;
const LONGEST_NAME: usize = 4096;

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

pub(super) fn check_size(elf: &Elf<'_>) -> Result<(), Error> {
    fn fit<'a>(names: impl Iterator<Item = &'a str>) -> bool {
        names.enumerate().all(|(position, name)| position < MOST_NAMES && name.len() < LONGEST_NAME)
    }
    let folders = elf.rpaths.iter().chain(&elf.runpaths).flat_map(|list| list.split(':'));
    if fit(elf.libraries.iter().copied()) && fit(folders) {
        return Ok(());
    }
    Err(Error::TooLarge("it names more than 1,024 libraries or folders, or one too long to open"))
}
