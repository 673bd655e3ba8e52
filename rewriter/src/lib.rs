//! Translates an ELF file so that it masks its secret stores.
//!
//! The passes, in order: `elf::input` reads the file, `code` finds its instructions and their
//! liveness, `treatment` decides what each one needs, `translate` writes its new code, `optimize`
//! plans a faster copy of the code that runs, `linearize` one that takes both ways at secret branches,
//! `unwind` describes that code to exception handling, and `elf::output` appends it all to the file.

mod assembler;
#[cfg(test)]
mod checker;
mod code;
mod elf;
mod error;
mod fragments;
mod launcher;
mod linearize;
mod optimize;
mod statistics;
mod translate;
mod translation;
mod treatment;
mod unwind;

use cfx_formats::profile::{ModuleProfile, sha256_hex};
use cfx_formats::settings::Masking;

pub use elf::linkage::Linkage;
pub use elf::origins::{original_address, program_address};
pub use error::Error;
pub use launcher::{LauncherModule, LauncherSpec, PublicInput, Sources, launcher};
pub use statistics::{OpenReason, OpenSite, Statistics};

use code::Listing;
use elf::input::Module;
use elf::output::Placement;
use translation::Translation;
use treatment::Treatments;

pub struct Hardened {
    pub elf: Vec<u8>,
    pub statistics: Statistics,
}

/// Refuses a file that cfx cannot harden, else says what it needs in order to load.
pub fn inspect(elf: &[u8]) -> Result<Linkage, Error> {
    Module::parse(elf).map(|module| Linkage::of(&module.elf))
}

/// `profile` is `None` for a module that never ran under the analyzer.
pub fn rewrite(
    elf: &[u8],
    profile: Option<&ModuleProfile>,
    masking: &Masking,
) -> Result<Hardened, Error> {
    let module = Module::parse(elf)?;
    if let Some(profile) = profile {
        let actual = sha256_hex(elf);
        if actual != profile.sha256 {
            return Err(Error::ProfileMismatch { profiled: profile.sha256.clone(), actual });
        }
    }
    let unprofiled = ModuleProfile::default();
    let profile = profile.unwrap_or(&unprofiled);

    let listing = Listing::of(&module, profile.sites.keys().copied());
    let treatments = Treatments::new(&listing, profile, masking);
    let linear = linearize::Plan::of(&listing, &treatments, profile, masking);
    let placement = Placement::after(&module);
    let translation =
        Translation::of(&listing, &treatments, linear.as_ref(), masking, placement.code_address())?;
    let mut elf = elf::output::write(&listing, &placement, &translation, masking)?;
    if linear.is_some_and(|plan| plan.has_copy()) {
        elf::eager::bind_at_once(&module.elf, &mut elf);
    }
    Ok(Hardened { elf, statistics: translation.statistics })
}
