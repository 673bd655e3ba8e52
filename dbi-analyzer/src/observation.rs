//! Sums up a journal.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use cfx_formats::exposure::Exposures;
use cfx_formats::profile::{self, Profile};
use cfx_formats::repeats::{BoundaryStores, RepeatSite, Repeats, Tally};
use cfx_journal::records::{
    Block, CHANCE_UNIT, Exec, Failure, Process, Run, Site, Source, StoreClass,
};
use cfx_journal::{Journal, Word};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::modules::Modules;

/// How many instructions of a module a warning names.
const PLACES_NAMED: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    pub profile: Profile,
    pub repeats: Repeats,
    /// The stacks and figures of the profile's dependences and of the repeating stores.
    pub exposures: Exposures,
    /// The named sources that yielded no byte.
    pub unread_secrets: Vec<String>,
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
        warnings.extend(blind_spots(journal, &mut modules));
        let repeats = repeats(journal, &mut modules);
        let unread_secrets = (journal.entries::<Source>().zip(source_names))
            .filter(|(source, _)| !source.bytes_read.is_set())
            .map(|(_, name)| name.clone())
            .collect();
        let generated_code = programs(journal, &mut modules, |it| &it.ran_code_outside_files);
        let exposures = crate::exposures::sum_up(journal, &mut modules);
        let profile = profile(journal, modules);
        Ok(Self { profile, repeats, exposures, unread_secrets, generated_code, warnings })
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
    let mut ordinary = BoundaryStores::default();
    let mut sites = Vec::new();
    for site in journal.entries::<Site>() {
        let stores = |class: StoreClass| BoundaryStores {
            secret_stores: site.judged[class as usize].get(),
            repeating_stores: site.repeating[class as usize].get(),
        };
        repeats.atomic_words.merge(stores(StoreClass::Atomic));
        repeats.runtime_copies.merge(stores(StoreClass::RuntimeCopy));
        ordinary.merge(stores(StoreClass::Ordinary));
        let expected_by_chance = site.chances.get() as f64 * CHANCE_UNIT;
        repeats.expected_by_chance += expected_by_chance;
        let repeating_stores = stores(StoreClass::Ordinary).repeating_stores;
        if repeating_stores > 0 || expected_by_chance > 0.0 {
            let (module, address) = locate(&site, modules);
            sites.push(RepeatSite { module, address, repeating_stores, expected_by_chance });
        }
    }
    let mut blocks = BTreeMap::<_, Tally>::new();
    for block in journal.entries::<Block>() {
        let tally = blocks.entry((block.pid.get(), block.address.get())).or_default();
        tally.repeating_stores = tally.repeating_stores.saturating_add(block.repeating.get());
        tally.expected_by_chance += block.chances.get() as f64 * CHANCE_UNIT;
    }
    Repeats {
        secret_stores: ordinary.secret_stores,
        repeating_stores: ordinary.repeating_stores,
        repeating_blocks: blocks.len() as u64,
        worst_block: blocks.into_values().fold(Tally::default(), Tally::worse),
        sites: RepeatSite::ranked(sites),
        timeline: crate::timeline::draw(journal),
        ..repeats
    }
}

fn locate(site: &Site, modules: &mut Modules) -> (PathBuf, u64) {
    modules.locate(site.file.get(), site.offset.get())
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

/// What the analysis did not follow, and what masking cannot keep correct.
fn blind_spots(journal: Journal, modules: &mut Modules) -> BTreeSet<String> {
    let mut warnings = BTreeSet::new();
    for exec in journal.entries::<Exec>().filter(|exec| exec.awaited_pid.is_set()) {
        let program = String::from_utf8_lossy(&exec.tail()).into_owned();
        warnings.insert(format!("the analyzer could not follow a process into {program}"));
    }
    for program in programs(journal, modules, |it| &it.ran_code_outside_files) {
        warnings.insert(format!(
            "{} ran code that is in no ELF file, as a JIT does; that code cannot be hardened",
            program.display()
        ));
    }
    for program in programs(journal, modules, |it| &it.shared_too_much) {
        warnings.insert(format!(
            "{} shared more memory or pipes than the analyzer can follow between processes",
            program.display()
        ));
    }
    let mut racing = BTreeMap::<PathBuf, BTreeSet<u64>>::new();
    for site in journal.entries::<Site>().filter(|site| site.raced.is_set()) {
        let (module, address) = locate(&site, modules);
        racing.entry(module).or_default().insert(address);
    }
    for (module, addresses) in racing {
        let mut places: Vec<_> =
            addresses.iter().take(PLACES_NAMED).map(|address| format!("{address:#x}")).collect();
        if addresses.len() > PLACES_NAMED {
            places.push(format!("{} more", addresses.len() - PLACES_NAMED));
        }
        warnings.insert(format!(
            "threads or processes race on masked memory with plain instructions in {} ({}); \
             the hardened program can compute wrong values there",
            module.display(),
            places.join(", ")
        ));
    }
    warnings
}
