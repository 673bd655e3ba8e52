//! Puts what a hardened run showed in the terms of the original files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, mem};

use cfx_abi::marker::GUARD_PREFIX;
use cfx_analyzer::Observation;
use cfx_formats::dependence::{Dependence, Extent, SecretAccess};
use cfx_formats::profile::{ModuleProfile, Site};
use cfx_formats::repeats::RepeatSite;
use cfx_formats::report::ModuleReport;
use goblin::elf::Elf;
use iced_x86::{Decoder, DecoderOptions, Instruction};

use super::abilities::Abilities;
use crate::symbols::bytes_at;

/// The hardened files are in `folder`, which the program saw as `seen_as`.
///
/// Of the profile, only what the original instruction can do itself is kept. The rest is the work of
/// code that the translation adds, and stays among the exposures.
pub fn attribute(run: &mut Observation, modules: &[ModuleReport], folder: &Path, seen_as: &Path) {
    let Observation { profile, repeats, exposures, .. } = run;
    for ran in &mut profile.modules {
        let Some(module) = modules.iter().find(|it| seen_as.join(&it.file) == ran.path) else {
            continue;
        };
        let bytes = fs::read(folder.join(&module.file)).unwrap_or_default();
        let Ok(elf) = Elf::parse(&bytes) else { continue };
        let file = HardenedFile { bytes: &bytes, elf };
        let sites = repeats.sites.iter_mut().map(|it| (&mut it.module, &mut it.address));
        let exposed = exposures.sites.iter_mut().map(|it| (&mut it.module, &mut it.address));
        for (path, address) in sites.chain(exposed).filter(|(path, _)| **path == ran.path) {
            if let Some(original) = cfx_rewriter::original_address(&bytes, *address) {
                (*path, *address) = (module.path.clone(), original);
            }
        }
        for frame in exposures.frames.iter_mut().filter(|frame| frame.module == ran.path) {
            if let Some(call) = file.origin(frame.return_address.saturating_sub(1)) {
                (frame.module, frame.return_address) = (module.path.clone(), call.next_ip());
            }
        }
        *ran = ModuleProfile {
            path: module.path.clone(),
            sha256: module.sha256.clone(),
            sites: file.sites(&ran.sites),
            dependences: file.dependences(&ran.dependences),
            ..mem::take(ran)
        };
    }
    // What is left in the folder is a launcher, and the folder may be a draft that is about to move.
    let paths = (repeats.sites.iter_mut().map(|site| &mut site.module))
        .chain(exposures.sites.iter_mut().map(|site| &mut site.module))
        .chain(exposures.frames.iter_mut().map(|frame| &mut frame.module));
    for path in paths {
        if let Ok(launcher) = path.strip_prefix(seen_as).map(PathBuf::from) {
            *path = launcher;
        }
    }
    // One original instruction becomes several stores.
    repeats.sites = RepeatSite::ranked(mem::take(&mut repeats.sites));
}

/// It holds the original code too, at the original addresses.
struct HardenedFile<'a> {
    bytes: &'a [u8],
    elf: Elf<'a>,
}

impl HardenedFile<'_> {
    fn origin(&self, translated: u64) -> Option<Instruction> {
        let address = cfx_rewriter::original_address(self.bytes, translated)?;
        let code = bytes_at(self.bytes, &self.elf, address)?;
        Some(Decoder::with_ip(64, code, address, DecoderOptions::NONE).decode())
    }

    fn sites(&self, translated: &BTreeMap<u64, Site>) -> BTreeMap<u64, Site> {
        let mut sites = BTreeMap::<u64, Site>::new();
        for (address, site) in translated {
            let Some(origin) = self.origin(*address) else { continue };
            let Abilities { loads, stores, .. } = Abilities::of(&origin);
            let stored = if stores { *site } else { Site::default() };
            let secret_loads = if loads { site.secret_loads } else { 0 };
            let own = Site { executions: 0, secret_loads, ..stored };
            if own != Site::default() {
                sites.entry(origin.ip()).or_default().merge(&own);
            }
        }
        sites
    }

    fn dependences(&self, translated: &BTreeMap<u64, Dependence>) -> BTreeMap<u64, Dependence> {
        let mut dependences = BTreeMap::<u64, Dependence>::new();
        for (address, seen) in translated {
            let Some(origin) = self.origin(*address) else { continue };
            let Abilities { branches, address_registers, .. } = Abilities::of(&origin);
            let first_byte = bytes_at(self.bytes, &self.elf, *address).and_then(<[u8]>::first);
            let own = Dependence {
                branch: seen.branch.filter(|_| branches && first_byte != Some(&GUARD_PREFIX)),
                access: None,
                slow_operands: seen.slow_operands,
            };
            let access = seen.access.and_then(|access| through(address_registers, access));
            if own != Dependence::default() || access.is_some() {
                let all = dependences.entry(origin.ip()).or_default();
                all.merge(&own);
                all.access = all.access.into_iter().chain(access).reduce(more_telling);
            }
        }
        dependences
    }
}

/// A translation may compute the address in a register of its own. Then any of the original's may be
/// the secret one, and only the addresses that were reached say something.
fn through(address_registers: u16, access: SecretAccess) -> Option<SecretAccess> {
    if access.secret_registers & !address_registers == 0 {
        return Some(access);
    }
    let extent = match access.extent {
        Extent::Index { .. } => Extent::Unknown,
        extent => extent,
    };
    let access = SecretAccess { secret_registers: address_registers, extent, ..access };
    Some(access).filter(|_| address_registers != 0)
}

/// Of two accesses that stand for one of the original. Merging would lose the extent that one has.
fn more_telling(one: SecretAccess, other: SecretAccess) -> SecretAccess {
    let executions = one.executions.max(other.executions);
    match (one.extent, other.extent) {
        (_, Extent::Unknown) => one,
        (Extent::Unknown, _) => other,
        _ if one.secret_registers == other.secret_registers => {
            match one.extent.hull(other.extent) {
                Extent::Unknown => one,
                extent => SecretAccess { executions, extent, ..one },
            }
        }
        _ if other.secret_registers.count_ones() < one.secret_registers.count_ones() => other,
        _ => one,
    }
}
