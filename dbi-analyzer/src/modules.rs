//! Turns the files and offsets that the client saw into modules and virtual addresses.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use cfx_formats::profile::{ModuleProfile, sha256_hex};
use cfx_journal::records::File;
use cfx_journal::{Id, Journal};
use goblin::elf::program_header::PT_LOAD;
use goblin::elf::{Elf, ProgramHeader};

/// Several times what the rewriter accepts, which leaves room for debugging information.
const LARGEST_FILE: u64 = 4 << 30;

/// What stands for the module of code that is in none.
const NO_MODULE: &str = "[code outside ELF files]";

pub struct Module {
    pub profile: ModuleProfile,
    segments: Vec<ProgramHeader>,
}

impl Module {
    fn read(root: &Path, path: &Path) -> Result<Self, String> {
        let file = root.join(path.strip_prefix("/").unwrap_or(path));
        let status = fs::metadata(&file).map_err(|error| error.to_string())?;
        if !status.is_file() {
            return Err("it is no regular file".into());
        } else if status.len() > LARGEST_FILE {
            return Err(format!("it is larger than {} GiB", LARGEST_FILE >> 30));
        }
        let bytes = fs::read(file).map_err(|error| error.to_string())?;
        let segments = loaded_segments(&bytes).map_err(|_| "it is not an ELF file")?;
        let profile =
            ModuleProfile { path: path.into(), sha256: sha256_hex(&bytes), ..Default::default() };
        Ok(Self { profile, segments })
    }

    /// Whether a virtual address lies in one of the file's segments.
    pub fn contains(&self, address: u64) -> bool {
        self.segments.iter().any(|segment| address.wrapping_sub(segment.p_vaddr) < segment.p_memsz)
    }

    pub fn address(&self, offset: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let inside = offset.checked_sub(segment.p_offset)?;
            (inside < segment.p_filesz).then(|| segment.p_vaddr.wrapping_add(inside))
        })
    }
}

fn loaded_segments(bytes: &[u8]) -> goblin::error::Result<Vec<ProgramHeader>> {
    let header = Elf::parse_header(bytes)?;
    let context = goblin::container::Ctx::new(header.container()?, header.endianness()?);
    let mut segments =
        ProgramHeader::parse(bytes, header.e_phoff as usize, header.e_phnum.into(), context)?;
    segments.retain(|segment| segment.p_type == PT_LOAD);
    Ok(segments)
}

/// Every process has its own [`File`] entries, and those of one path share a module.
pub struct Modules {
    modules: Vec<Module>,
    by_file: BTreeMap<Id, usize>,
}

impl Modules {
    pub fn read(journal: Journal, root: &Path, warnings: &mut Vec<String>) -> Self {
        let mut files = BTreeMap::<PathBuf, Vec<Id>>::new();
        for file in journal.entries::<File>() {
            files.entry(OsString::from_vec(file.tail()).into()).or_default().push(file.id);
        }
        let (mut modules, mut by_file) = (Vec::new(), BTreeMap::new());
        for (path, ids) in files {
            match Module::read(root, &path) {
                Ok(module) => {
                    by_file.extend(ids.into_iter().map(|id| (id, modules.len())));
                    modules.push(module);
                }
                Err(cause) => warnings.push(format!(
                    "{} was mapped as code and cannot be hardened: {cause}",
                    path.display()
                )),
            }
        }
        Self { modules, by_file }
    }

    pub fn of_file(&mut self, file: Id) -> Option<&mut Module> {
        self.modules.get_mut(*self.by_file.get(&file)?)
    }

    /// The path and the virtual address of an offset in a file.
    pub fn locate(&mut self, file: Id, offset: u64) -> (PathBuf, u64) {
        self.of_file(file)
            .and_then(|module| Some((module.profile.path.clone(), module.address(offset)?)))
            .unwrap_or_else(|| (NO_MODULE.into(), offset))
    }

    /// Sorted by path.
    pub fn into_profiles(self) -> Vec<ModuleProfile> {
        self.modules.into_iter().map(|module| module.profile).collect()
    }
}
