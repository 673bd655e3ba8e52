//! A launcher is the runtime with one more segment, which holds a manifest.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use cfx_abi::cpuid::WORD_COUNT;
use cfx_abi::layout::PAGE;
use cfx_abi::manifest::{self, Kind};
use goblin::elf::program_header::{PF_R, PT_GNU_RELRO, PT_LOAD};
use goblin::elf::section_header::{SHF_ALLOC, SHT_PROGBITS};
use goblin::elf::{Elf, ProgramHeader, SectionHeader};

use crate::Error;
use crate::read::module::malformed;
use crate::write::sections::{self, SectionTable};

const RUNTIME: &[u8] = include_bytes!(env!("CFX_RUNTIME"));

pub struct LauncherSpec {
    /// The folder of hardened modules: absolute, or relative to the launcher's own folder.
    pub store: PathBuf,
    /// An index into `modules`, as `interpreter` is.
    pub program: usize,
    pub interpreter: Option<usize>,
    pub cpu_features: [u32; WORD_COUNT],
    pub modules: Vec<LauncherModule>,
    /// Absolute, or relative as the store is.
    pub drift_log: Option<PathBuf>,
    pub sources: Sources,
}

/// Which input the runtime masks.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// Absolute paths of files and folders.
    pub files: Vec<PathBuf>,
    /// Local addresses: a path, `@NAME` or `tcp:PORT`.
    pub sockets: Vec<String>,
    /// As the first hardened program inherits them.
    pub descriptors: Vec<u32>,
    /// Names of environment variables.
    pub variables: Vec<String>,
    pub randomness: bool,
    /// For a program whose keys may lie anywhere: all other files and streams are secret too.
    pub only_public: Option<PublicInput>,
}

/// What the analysed run read, and was no secret.
#[derive(Clone, Debug, Default)]
pub struct PublicInput {
    /// Absolute paths.
    pub files: Vec<PathBuf>,
    /// Inherited ones.
    pub descriptors: Vec<u32>,
    /// The words that this program was started with, its own name first.
    pub command: Vec<String>,
    /// The positions in `command` of the words that name a public file, alone or after `=`.
    pub arguments: Vec<usize>,
}

impl Sources {
    fn records(&self) -> Vec<(Kind, Vec<u8>)> {
        fn paths(kind: Kind, paths: &[PathBuf]) -> impl Iterator<Item = (Kind, Vec<u8>)> {
            paths.iter().map(move |path| (kind, path.as_os_str().as_bytes().into()))
        }
        fn texts(kind: Kind, items: &[impl ToString]) -> impl Iterator<Item = (Kind, Vec<u8>)> {
            items.iter().map(move |item| (kind, item.to_string().into()))
        }
        let mut records: Vec<_> = paths(Kind::SecretFile, &self.files)
            .chain(texts(Kind::SecretSocket, &self.sockets))
            .chain(texts(Kind::SecretDescriptor, &self.descriptors))
            .chain(texts(Kind::SecretVariable, &self.variables))
            .chain(self.randomness.then_some((Kind::SecretRandomness, Vec::new())))
            .collect();
        if let Some(public) = &self.only_public {
            records.push((Kind::SecretUnlessPublic, Vec::new()));
            records.extend(paths(Kind::PublicFile, &public.files));
            records.extend(texts(Kind::PublicDescriptor, &public.descriptors));
            let places = public.arguments.iter().filter_map(|position| public.place(*position));
            records.extend(places.map(|place| (Kind::PublicArgument, place.into())));
        }
        records
    }
}

impl PublicInput {
    fn place(&self, position: usize) -> Option<String> {
        let (before, word) =
            (self.command.get(position.checked_sub(1)?)?, self.command.get(position)?);
        let option = if position > 1 && before.starts_with('-') { before } else { "" };
        let prefix = word.find('=').map_or("", |equals| &word[..=equals]);
        Some(format!("{position}\0{option}\0{prefix}"))
    }
}

#[derive(Clone, Debug)]
pub struct LauncherModule {
    /// The canonical path first, then aliases.
    pub original_paths: Vec<PathBuf>,
    /// The hardened file's name in the store.
    pub file_name: String,
    /// For a program, what `execve` runs in its place: absolute, or relative as the store is.
    pub launcher: Option<PathBuf>,
}

pub fn launcher(spec: &LauncherSpec) -> Result<Vec<u8>, Error> {
    let mut list = Vec::new();
    let mut add = |kind: Kind, content: &[u8]| {
        let record =
            manifest::record(kind, content).ok_or(Error::TooLarge("a path exceeds 64 KiB"))?;
        list.extend(record);
        Ok(())
    };
    add(Kind::CpuFeatures, spec.cpu_features.map(u32::to_le_bytes).as_flattened())?;
    for (index, module) in spec.modules.iter().enumerate() {
        add(Kind::Module, spec.store.join(&module.file_name).as_os_str().as_bytes())?;
        for path in &module.original_paths {
            add(Kind::Original, path.as_os_str().as_bytes())?;
        }
        if let Some(path) = &module.launcher {
            add(Kind::Launcher, path.as_os_str().as_bytes())?;
        }
        if index == spec.program {
            add(Kind::IsProgram, &[])?;
            if let Some(path) = &spec.drift_log {
                add(Kind::DriftLog, path.as_os_str().as_bytes())?;
            }
        }
        if Some(index) == spec.interpreter {
            add(Kind::IsInterpreter, &[])?;
        }
    }
    for (kind, content) in spec.sources.records() {
        add(kind, &content)?;
    }
    list.extend(manifest::MAGIC.to_le_bytes());
    with_segment(&list)
}

/// The runtime with `content` as its last segment and as a section, so that `strip` keeps it.
fn with_segment(content: &[u8]) -> Result<Vec<u8>, Error> {
    let runtime = Elf::parse(RUNTIME).map_err(malformed)?;
    let lacks = |what| malformed(format!("cfx's runtime has no {what}"));
    let mut segments = runtime.program_headers.clone();
    // Only a dynamic loader would act on this header, so its place is free.
    let spare = segments.iter().position(|segment| segment.p_type == PT_GNU_RELRO);
    segments.remove(spare.ok_or_else(|| lacks("spare program header"))?);
    let last = segments.iter().rposition(|segment| segment.p_type == PT_LOAD);
    let last = last.ok_or_else(|| lacks("segment"))?;
    let address = (segments[last].p_vaddr + segments[last].p_memsz).next_multiple_of(PAGE);
    let names = runtime.section_headers.get(usize::from(runtime.header.e_shstrndx));
    let names = names.and_then(|names| RUNTIME.get(names.file_range()?));
    let mut sections =
        SectionTable::new(runtime.section_headers, names.ok_or_else(|| lacks("sections"))?);
    sections.clear(runtime.header.e_shstrndx.into());

    let offset = (RUNTIME.len() as u64).next_multiple_of(PAGE);
    let size = content.len() as u64;
    let kind = sections::kind(SHT_PROGBITS, SHF_ALLOC, 1);
    let section = SectionHeader { sh_addr: address, sh_offset: offset, sh_size: size, ..kind };
    sections.add(".cfx.manifest", section);
    let segment = ProgramHeader {
        p_type: PT_LOAD,
        p_flags: PF_R,
        p_offset: offset,
        p_vaddr: address,
        p_paddr: address,
        p_filesz: size,
        p_memsz: size,
        p_align: PAGE,
    };
    segments.insert(last + 1, segment);

    let mut file = RUNTIME.to_vec();
    let room = file.iter_mut().skip(runtime.header.e_phoff as usize);
    room.zip(segments.iter().flat_map(sections::segment_bytes)).for_each(|(old, new)| *old = new);
    file.resize(offset as usize, 0);
    file.extend(content);
    sections.write(&mut file);
    Ok(file)
}
