//! Sums up a journal.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use cfx_formats::exposure::Exposures;
use cfx_formats::profile::{self, Profile};
use cfx_formats::repeats::{BoundaryStores, RepeatSite, Repeats, Tally};
use cfx_journal::records::{
    Block, Exec, Failure, Process, PublicFile, Run, Site, Source, SourceKind, StoreClass,
};
use cfx_journal::{Journal, Word};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::modules::Modules;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    pub profile: Profile,
    pub repeats: Repeats,
    /// The stacks and figures of the profile's dependences and of the repeating stores.
    pub exposures: Exposures,
    /// The named sources that yielded no byte.
    pub unread_secrets: Vec<String>,
    /// Whether every secret came from randomness.
    pub has_only_randomness: bool,
    /// The files that an original program read and that held no secret, as it saw them.
    pub public_files: BTreeSet<PathBuf>,
    /// The suspect variables that the program read.
    pub read_suspects: Vec<String>,
    /// What escaped the analyzer, in words. Nothing is known of the secrets there.
    pub unfollowed: Vec<String>,
    /// The programs whose processes ran code that is in no ELF file.
    pub generated_code: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

impl Observation {
    pub(crate) fn from_journal(
        journal: Journal,
        source_names: &[String],
        root: &Path,
    ) -> Result<Self, Error> {
        if let Some(failure) = journal.entries::<Failure>().next() {
            return Err(Error::Incomplete(String::from_utf8_lossy(&failure.tail()).into()));
        }
        if journal.entries::<Process>().next().is_none() {
            return Err(Error::NeverStarted);
        }
        let mut warnings = Vec::new();
        let mut modules = Modules::read(journal, root, &mut warnings);
        let unfollowed = unfollowed(journal, &mut modules);
        let repeats = repeats(journal, &mut modules);
        let unread_secrets = (journal.entries::<Source>().zip(source_names))
            .filter(|(source, _)| !source.bytes_read.is_set())
            .map(|(_, name)| name.clone())
            .collect();
        let generated_code = programs(journal, &mut modules, |it| &it.ran_code_outside_files);
        warnings.extend(generated_code.iter().map(|program| {
            format!(
                "{} ran code that is in no ELF file, as a JIT does; that code cannot be hardened",
                program.display()
            )
        }));
        let read_suspects = (journal.entries::<Source>())
            .filter(|source| source.is(SourceKind::Suspect) && source.bytes_read.is_set())
            .map(|source| String::from_utf8_lossy(&source.tail()).into_owned())
            .collect();
        let has_only_randomness =
            journal.header.secret_bytes.get() == journal.header.random_bytes.get();
        let public_files = (journal.entries::<PublicFile>())
            .filter_map(|file| String::from_utf8(file.tail()).ok().map(PathBuf::from))
            .filter(|path| path.is_absolute() && !path.starts_with("/proc"))
            .collect();
        let exposures = crate::exposures::sum_up(journal, &mut modules);
        let profile = profile(journal, modules);
        Ok(Self {
            profile,
            repeats,
            exposures,
            unread_secrets,
            has_only_randomness,
            public_files,
            read_suspects,
            unfollowed,
            generated_code,
            warnings,
        })
    }
}

fn profile(journal: Journal, mut modules: Modules) -> Profile {
    for process in journal.entries::<Process>() {
        if let Some(module) = modules.of_file(process.program.get()) {
            module.profile.program = true;
            module.profile.program_held_secrets |= process.held_secrets.is_set();
        }
    }
    let mut add = |file, offset, counts: profile::Site| {
        if let Some(module) = modules.of_file(file)
            && let Some(address) = module.address(offset)
        {
            module.profile.sites.entry(address).or_default().merge(&counts);
        }
    };
    for run in journal.entries::<Run>().filter(|run| run.executions.is_set()) {
        let counts = profile::Site { executions: run.executions.get(), ..Default::default() };
        run.tail_words().for_each(|offset| add(run.file.get(), offset, counts));
    }
    for site in journal.entries::<Site>() {
        let counts = profile::Site {
            executions: 0,
            secret_loads: site.secret_loads.get(),
            secret_stores: site.secret_stores.get(),
            secret_overwrites: site.secret_overwrites.get(),
            splits32: site.splits32.get(),
            splits64: site.splits64.get(),
        };
        if counts != profile::Site::default() {
            add(site.file.get(), site.offset.get(), counts);
        }
    }
    let cpu_features = journal.header.absent_features.each_ref().map(|word| !word.get() as u32);
    Profile { cpu_features, modules: modules.into_profiles() }
}

fn repeats(journal: Journal, modules: &mut Modules) -> Repeats {
    let mut repeats = Repeats::default();
    let mut all = BoundaryStores::default();
    let mut sites = Vec::new();
    for site in journal.entries::<Site>() {
        let stores = |class: StoreClass| BoundaryStores {
            secret_stores: site.judged[class as usize].get(),
            repeating_stores: site.repeating[class as usize].get(),
        };
        repeats.atomic_words.merge(stores(StoreClass::Atomic));
        repeats.runtime_copies.merge(stores(StoreClass::KernelCopy));
        let mut own = stores(StoreClass::Ordinary);
        own.merge(stores(StoreClass::Atomic));
        all.merge(own);
        let (unmasked_stores, repeating_stores) = (site.unmasked.get(), own.repeating_stores);
        repeats.unmasked_stores = repeats.unmasked_stores.saturating_add(unmasked_stores);
        if unmasked_stores > 0 || repeating_stores > 0 {
            let (module, address) = modules.locate(site.file.get(), site.offset.get());
            let place = RepeatSite { module, address, ..RepeatSite::default() };
            sites.push(RepeatSite { unmasked_stores, repeating_stores, ..place });
        }
    }
    let mut blocks = BTreeMap::<_, u64>::new();
    for block in journal.entries::<Block>() {
        let sum = blocks.entry((block.pid.get(), block.address.get())).or_default();
        *sum = sum.saturating_add(block.repeating.get());
    }
    let most = blocks.values().copied().max().unwrap_or(0);
    Repeats {
        secret_stores: all.secret_stores,
        repeating_stores: all.repeating_stores,
        repeating_blocks: blocks.len() as u64,
        worst_block: Tally { repeating_stores: most, ..Tally::default() },
        sites: RepeatSite::ranked(sites),
        secret_buffers: journal.header.secret_buffers.get(),
        secret_frames: journal.header.secret_frames.get(),
        timeline: crate::timeline::draw(journal),
        ..repeats
    }
}

/// The programs of the processes that have a flag set.
fn programs(journal: Journal, modules: &mut Modules, flag: fn(&Process) -> &Word) -> Vec<PathBuf> {
    let flagged = journal.entries::<Process>().filter(|process| flag(process).is_set());
    let paths = flagged.map(|process| {
        modules
            .of_file(process.program.get())
            .map_or("a program".into(), |it| it.profile.path.clone())
    });
    paths.collect::<BTreeSet<_>>().into_iter().collect()
}

fn unfollowed(journal: Journal, modules: &mut Modules) -> Vec<String> {
    let mut escapes = BTreeSet::new();
    for exec in journal.entries::<Exec>().filter(|exec| exec.awaited_pid.is_set()) {
        let program = String::from_utf8_lossy(&exec.tail()).into_owned();
        escapes.insert(format!("the analyzer could not follow a process into {program}"));
    }
    for program in programs(journal, modules, |it| &it.shared_too_much) {
        escapes.insert(format!(
            "{} shared more memory or pipes than the analyzer can follow between processes",
            program.display()
        ));
    }
    escapes.into_iter().collect()
}
