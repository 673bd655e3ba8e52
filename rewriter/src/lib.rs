//! Translates an ELF file so that it masks its secret stores.
//!
//! The phases, in order, each of which uses only those before it: `read` parses the file and finds its code,
//! `program` divides that into blocks and functions, `facts` says what holds at each instruction, `baseline`
//! translates each one alone, `tier` translates whole functions for the tags that the profile saw, `channels`
//! overrides both where a secret steers an address or a branch, and `write` appends it all to the file.
//! The code for one instruction comes from `cfx-emit`.

mod baseline;
mod channels;
#[cfg(test)]
mod checker;
mod error;
mod facts;
mod program;
mod read;
mod statistics;
mod tier;
mod write;

use cfx_formats::profile::{ModuleProfile, sha256_hex};
use cfx_formats::settings::Masking;

pub use error::Error;
pub use read::linkage::Linkage;
pub use read::origins::{header, original_address, program_address};
pub use statistics::{OpenReason, OpenSite, Statistics};
pub use write::launcher::{LauncherModule, LauncherSpec, PublicInput, Sources, launcher};

use facts::Facts;
use program::Program;
use read::module::Module;
use write::output::Placement;
use write::translation::Translation;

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

    let program = Program::of(&module, profile.sites.keys().copied());
    let (facts, placement) = (Facts::of(&program, profile, masking), Placement::after(&module));
    let translation = Translation::of(&facts, masking, placement.code_address())?;
    let mut elf = write::output::write(&program, &placement, &translation)?;
    // The loader keeps no whole `zmm` registers while it binds a symbol.
    if translation.has_runs || facts.has_avx512 {
        write::eager::bind_at_once(&module.elf, &mut elf);
    }
    Ok(Hardened { elf, statistics: translation.statistics })
}

/// What the phases make of a file, as text: its blocks, and then each version of each optimized function.
pub fn listing(elf: &[u8], profile: &ModuleProfile, masking: &Masking) -> Result<String, Error> {
    let module = Module::parse(elf)?;
    let program = Program::of(&module, profile.sites.keys().copied());
    let facts = Facts::of(&program, profile, masking);
    let channels = channels::Channels::plan(&facts, masking, 0);
    let overrides = channels.in_baseline(&mut baseline::Code::new(&facts, masking));
    let selection = tier::Selection::of(&facts, masking, &overrides);
    Ok(format!("{program}{}", tier::print(&facts, masking, &selection, &overrides)))
}
