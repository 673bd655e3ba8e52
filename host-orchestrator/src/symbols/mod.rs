//! Names addresses of original files: by their symbols, unwind entries and debugging information.

pub mod debug_files;
pub mod functions;
mod lines;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use cfx_formats::finding::Frame;
use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;

use self::functions::Functions;
use crate::system::root::Root;

/// A module's path as the program sees it, and a virtual address in that file.
pub type Place = (PathBuf, u64);

/// Remembers what it has looked up, since opening a module's debugging information is slow.
pub struct Names {
    root: Root,
    known: BTreeMap<Place, Frame>,
}

impl Names {
    pub fn new(root: &Root) -> Self {
        Self { root: root.clone(), known: BTreeMap::new() }
    }

    pub fn look_up<'a>(&mut self, places: impl IntoIterator<Item = &'a Place>) {
        let new = places.into_iter().filter(|place| !self.known.contains_key(*place));
        let new = Vec::from_iter(BTreeSet::from_iter(new));
        for alike in new.chunk_by(|one, next| one.0 == next.0) {
            let mut frames = Vec::from_iter(alike.iter().copied().map(nameless));
            describe(&self.root, &alike[0].0, &mut frames);
            self.known.extend(alike.iter().copied().cloned().zip(frames));
        }
    }

    /// Has no names unless the place was looked up.
    pub fn frame(&self, place: &Place) -> Frame {
        self.known.get(place).cloned().unwrap_or_else(|| nameless(place))
    }
}

fn nameless((module, address): &Place) -> Frame {
    Frame { module: module.clone(), address: *address, ..Frame::default() }
}

fn describe(root: &Root, path: &Path, frames: &mut [Frame]) -> Option<()> {
    let module = root.read(path).ok().filter(|_| path.is_absolute())?;
    let elf = Elf::parse(&module).ok()?;
    let separate = match lines::has_lines(&module) {
        true => None,
        false => debug_files::by_build_id(root, &module)
            .or_else(|| debug_files::by_debug_link(root, path, &module)),
    };
    let tables = [&module[..], separate.as_deref().unwrap_or_default()].map(Functions::of);
    for frame in frames.iter_mut() {
        match tables.iter().find_map(|table| table.containing(frame.address)) {
            Some((name, offset)) => {
                frame.function = Some(frame.address - offset);
                frame.symbol = Some(addr2line::demangle_auto(name.into(), None).into_owned());
            }
            None => frame.function = functions::unwound_start(&module, &elf, frame.address),
        }
    }
    let debug_file = separate.as_deref().unwrap_or(&module);
    lines::add(debug_file, debug_files::supplement(root, debug_file).as_deref(), frames)
}

/// From a virtual address to the end of its segment.
pub fn bytes_at<'a>(file: &'a [u8], elf: &Elf, address: u64) -> Option<&'a [u8]> {
    elf.program_headers.iter().filter(|it| it.p_type == PT_LOAD).find_map(|segment| {
        let skipped = address.checked_sub(segment.p_vaddr).filter(|it| *it < segment.p_filesz)?;
        file.get(segment.file_range())?.get(usize::try_from(skipped).ok()?..)
    })
}
