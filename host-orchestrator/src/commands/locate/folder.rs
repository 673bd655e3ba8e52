//! The hardened files of an output folder or a release, and what their addresses stand for.

use std::fs;
use std::path::{Path, PathBuf};

use cfx_abi::layout::PAGE;
use cfx_formats::profile::sha256_hex;
use cfx_formats::report::{ModuleReport, Report};
use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;

use super::places::{Mapping, Place, accessed_address};
use super::process::Process;
use super::{Error, Location, symbols};
use crate::pipeline::rewrite::store::LAUNCHERS;
use crate::system::janitor::Scratch;
use crate::system::root::Root;
use crate::terminal::failure::Failure;
use crate::workload::release;

pub struct Folder {
    /// Holds `lib/` and `bin/`.
    store: PathBuf,
    modules: Vec<ModuleReport>,
    /// Where the originals are.
    root: Root,
    _unpacked_image: Option<Scratch>,
}

/// A hardened module, or a launcher.
struct Candidate<'a> {
    module: Option<&'a ModuleReport>,
    file: PathBuf,
    bytes: Vec<u8>,
}

impl Folder {
    pub fn open(folder: &Path) -> Result<Self, Failure> {
        let Report { modules, .. } = release::read(folder, Report::FILE_NAME)?;
        if !release::is_release(folder) {
            let root = Root::new(Path::new("/"), Path::new("/"));
            return Ok(Self { store: folder.into(), modules, root, _unpacked_image: None });
        }
        let scratch = Scratch::temporary()?;
        let image = release::open_image(folder, &scratch.path().join("image"))?;
        let store = image.folder.join(release::STORE.trim_start_matches('/'));
        Ok(Self { store, modules, root: image.root, _unpacked_image: Some(scratch) })
    }

    pub fn locate(
        &self,
        asked: &str,
        place: &Place,
        process: Option<&Process>,
    ) -> Result<Location, Error> {
        let (candidate, address) = match place {
            Place::InFile(name, address) => {
                let first = self.candidates(name)?.into_iter().next();
                (first.ok_or_else(|| Error::Foreign(name.clone()))?, *address)
            }
            Place::Mapped(address, mapping) => self.in_mapping(*address, mapping)?,
            &Place::Address(address) => {
                let mut mappings = process.ok_or(Error::NoProcess(address))?.mappings.iter();
                let mapping = mappings.find(|mapping| mapping.addresses.contains(&address));
                self.in_mapping(address, mapping.ok_or(Error::Unmapped(address))?)?
            }
        };
        self.describe(asked, &candidate, address)
    }

    /// The files that `name` may stand for, the likeliest first. A program and its launcher share a name.
    fn candidates(&self, name: &str) -> Result<Vec<Candidate<'_>>, Error> {
        let path = Path::new(name.strip_suffix(" (deleted)").unwrap_or(name));
        let original = self.root.canonical(path).ok().filter(|_| path.is_absolute());
        let is_it = |module: &&ModuleReport| {
            module.file.file_name() == path.file_name() || Some(&module.path) == original.as_ref()
        };
        let modules = self.modules.iter().filter(is_it).map(|it| (Some(it), it.file.clone()));
        let launcher = path.file_name().map(|name| (None, Path::new(LAUNCHERS).join(name)));
        let launcher = launcher.filter(|(_, file)| self.store.join(file).is_file());
        let mut files: Vec<_> = modules.chain(launcher).collect();
        files.sort_by_key(|(module, file)| {
            (module.is_none_or(|it| it.path != path), !path.ends_with(file))
        });
        let read = |(module, file): (_, PathBuf)| {
            let path = self.store.join(&file);
            let bytes = fs::read(&path).map_err(|cause| Error::Read { path, cause })?;
            Ok(Candidate { module, file, bytes })
        };
        files.into_iter().map(read).collect()
    }

    /// The file that is mapped, and the virtual address in it.
    fn in_mapping(&self, address: u64, mapping: &Mapping) -> Result<(Candidate<'_>, u64), Error> {
        if mapping.file.is_empty() || !mapping.addresses.contains(&address) {
            return Err(Error::Unmapped(address));
        }
        let candidates = self.candidates(&mapping.file)?;
        let failure = if candidates.is_empty() { Error::Foreign } else { Error::OtherBuild };
        let placed = candidates.into_iter().find_map(|candidate| {
            let start = start_of(mapping, &candidate.bytes)?;
            Some((candidate, start.checked_add(address - mapping.addresses.start)?))
        });
        placed.ok_or_else(|| failure(mapping.file.clone()))
    }

    fn describe(&self, asked: &str, file: &Candidate<'_>, address: u64) -> Result<Location, Error> {
        let not_code = || Error::NotCode { file: file.file.display().to_string(), address };
        let (module, original, symbol) = match file.module {
            None => (&file.file, address, symbols::containing(&file.bytes, address)),
            Some(module) => {
                let at =
                    cfx_rewriter::program_address(&file.bytes, address).ok_or_else(not_code)?;
                let bytes = self.root.read(&module.path).ok();
                let bytes = bytes.filter(|bytes| sha256_hex(bytes) == module.sha256);
                let sources = symbols::Sources {
                    root: &self.root,
                    hardened: &file.bytes,
                    original: bytes.as_deref().map(|bytes| (module.path.as_path(), bytes)),
                };
                (&module.path, at, sources.name(at).or_else(|| sources.made_up_name(address, at)))
            }
        };
        let (symbol, symbol_offset) = symbol.unzip();
        let accessed = accessed_address(asked);
        let (asked, module, in_runtime) = (asked.into(), module.clone(), file.module.is_none());
        Ok(Location {
            asked,
            module,
            address: original,
            symbol,
            symbol_offset,
            in_runtime,
            accessed,
        })
    }
}

/// The virtual address at which `mapping` starts, if it can be of this file. Code is mapped whole, so its size
/// tells most builds apart. The runtime splits off its last pages, in which it binds calls.
fn start_of(mapping: &Mapping, file: &[u8]) -> Option<u64> {
    let size = mapping.addresses.end - mapping.addresses.start;
    let segments = Elf::parse(file).ok()?.program_headers;
    let links = cfx_rewriter::header(file, &segments).and_then(|header| header.links());
    segments.iter().filter(|segment| segment.p_type == PT_LOAD).find_map(|segment| {
        let skipped = segment.p_vaddr % PAGE;
        let (start, offset) = (segment.p_vaddr - skipped, segment.p_offset.checked_sub(skipped)?);
        let end = match links.as_ref().filter(|_| segment.is_executable()) {
            Some(links) => links.bound.start,
            None => segment.p_vaddr.checked_add(segment.p_filesz)?,
        };
        let length = end.checked_sub(start)?.checked_next_multiple_of(PAGE)?;
        let is_it =
            length == size && mapping.offset.map_or(segment.is_executable(), |it| it == offset);
        is_it.then_some(start)
    })
}
