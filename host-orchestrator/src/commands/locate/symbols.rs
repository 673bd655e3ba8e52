//! Names the function at an original address.

use std::path::Path;

use super::places::hexadecimal;
use crate::symbols::debug_files;
use crate::symbols::functions::{Functions, Symbol};
use crate::system::root::Root;

const MADE_UP: &str = "sub_";

pub struct Sources<'a> {
    pub root: &'a Root,
    /// Has the original's symbols and build ID, unless it was stripped.
    pub hardened: &'a [u8],
    /// `None` if it is gone or has changed.
    pub original: Option<(&'a Path, &'a [u8])>,
}

impl Sources<'_> {
    pub fn name(&self, address: u64) -> Option<Symbol> {
        let in_file = |bytes: &[u8]| containing(bytes, address);
        (self.original.and_then(|(_, bytes)| in_file(bytes)))
            .or_else(|| in_file(self.hardened).filter(|(name, _)| !name.starts_with(MADE_UP)))
            .or_else(|| in_file(&debug_files::by_build_id(self.root, self.hardened)?))
            .or_else(|| {
                let (path, bytes) = self.original?;
                in_file(&debug_files::by_debug_link(self.root, path, bytes)?)
            })
    }

    /// What gdb calls a function that has no name: `sub_` and its original address.
    pub fn made_up_name(&self, translated: u64, original: u64) -> Option<Symbol> {
        let (name, _) = containing(self.hardened, translated)?;
        let name = name.split('.').next()?;
        Some((name.into(), original.checked_sub(hexadecimal(name.strip_prefix(MADE_UP)?)?)?))
    }
}

pub fn containing(file: &[u8], address: u64) -> Option<Symbol> {
    Functions::of(file).containing(address)
}
