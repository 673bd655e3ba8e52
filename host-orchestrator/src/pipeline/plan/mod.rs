//! Decides which files to rewrite and which programs get a launcher.

pub mod linking;
mod plugins;
pub mod refusals;
mod search_path;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use cfx_formats::profile::{ModuleProfile, Profile};
use cfx_formats::report::{OpenItem, OpenKind};

use self::linking::{Error, Linker, Object, Process};
use crate::system::root::Root;

/// The most bytes of modules to harden on the chance that they are loaded.
const PLUGIN_BUDGET: u64 = 128 << 20;

pub struct Plan {
    pub root: Root,
    /// By path free of symbolic links.
    pub modules: BTreeMap<PathBuf, Module>,
    /// Those that were asked for, in their order, then their children.
    pub programs: Vec<Process>,
    pub open: Vec<OpenItem>,
}

#[derive(Debug, Default)]
pub struct Module {
    /// Other paths by which the file is opened.
    pub aliases: BTreeSet<PathBuf>,
    /// Whether hardening fails if this module cannot be rewritten.
    pub required: bool,
}

impl Plan {
    /// `programs` are to be hardened. The profile's other programs are taken for their children.
    /// `named` are further modules that they may load, and folders of such.
    pub fn new(
        linker: &Linker,
        programs: &[Process],
        profile: &Profile,
        named: &[PathBuf],
    ) -> Result<Self, Error> {
        let mut plan = Self {
            root: linker.root().clone(),
            modules: BTreeMap::new(),
            programs: programs.to_vec(),
            open: Vec::new(),
        };
        programs.iter().flat_map(Process::objects).for_each(|object| plan.add(object, true));
        let of_children = plan.add_children(linker, profile);
        let mut loaded = Vec::new();
        for module in profile.modules.iter().filter(|module| !module.program) {
            if !plan.modules.contains_key(&module.path) {
                // The profile does not say which process loaded it, so it may be one of ours.
                let required = !of_children.contains(&module.path);
                loaded.extend(plan.add_profiled(linker, &module.path, required)?);
            }
        }
        let mut hosts = Vec::new();
        for process in programs {
            hosts.extend(named_modules(linker, process, named)?);
        }
        hosts.iter().for_each(|object| plan.add(object, true));
        plan.add_plugins(linker, &loaded, &hosts);
        Ok(plan)
    }

    fn add(&mut self, object: &Object, required: bool) {
        let by_soname = object.soname.iter().map(|soname| object.path.with_file_name(soname));
        let is_alias = |alias: &PathBuf| {
            *alias != object.path && self.root.canonical(alias).is_ok_and(|to| to == object.path)
        };
        let module = self.modules.entry(object.path.clone()).or_default();
        module.aliases.extend(by_soname.chain([object.opened_as.clone()]).filter(is_alias));
        module.required |= required;
    }

    /// Returns what the children load at their start.
    ///
    /// A child that held no secret may hold one on another path, or start a program that does.
    fn add_children(&mut self, linker: &Linker, profile: &Profile) -> BTreeSet<PathBuf> {
        let is_child = |module: &&ModuleProfile| {
            module.program && !self.programs.iter().any(|ours| ours.program.path == module.path)
        };
        let children: Vec<_> = profile.modules.iter().filter(is_child).collect();
        let mut libraries = BTreeSet::new();
        for child in children {
            let process = linker.preflight(&child.path);
            let objects = process.iter().flat_map(Process::objects);
            libraries.extend(objects.map(|object| object.path.clone()));
            match process {
                Ok(process) => {
                    process.objects().for_each(|object| self.add(object, false));
                    self.programs.push(process);
                }
                Err(error) if child.program_held_secrets => {
                    let reason = format!("it held a secret, but {error}");
                    self.open.push(unhardened_program(&child.path, &reason));
                }
                Err(error) => {
                    let reason = format!("it held no secret, and {error}");
                    self.open.push(unhardened_program(&child.path, &reason));
                }
            }
        }
        libraries
    }

    fn add_profiled(
        &mut self,
        linker: &Linker,
        path: &Path,
        required: bool,
    ) -> Result<Option<Object>, Error> {
        match linker.library(path) {
            Ok(library) => {
                // The libraries that it needs were loaded with it, so they are in the profile too.
                self.add(&library, required);
                Ok(Some(library))
            }
            Err(error) if required => Err(error),
            Err(error) => {
                self.open.push(unhardened_module(&error));
                Ok(None)
            }
        }
    }

    /// Adds what the programs, their libraries, `loaded` and `named` may load, and what that may load
    /// in turn.
    fn add_plugins(&mut self, linker: &Linker, loaded: &[Object], named: &[Object]) {
        let (mut asked, mut tried, mut left_out) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        let mut spent = 0;
        for process in self.programs.clone() {
            let own = [&process.program].into_iter().chain(&process.libraries);
            let mut hosts: VecDeque<_> = own.chain(loaded).chain(named).cloned().collect();
            while let Some(host) = hosts.pop_front() {
                if !asked.insert(host.path.clone()) {
                    continue;
                }
                let mut found = plugins::of(linker, &process, &host);
                if loaded.iter().any(|object| object.path == host.path) {
                    found.extend(plugins::beside(linker, &process, &host));
                }
                for plugin in found.into_iter().filter(|plugin| tried.insert(plugin.clone())) {
                    match linker.load(&process, &plugin) {
                        Ok(objects) if spent + self.growth(&objects) > PLUGIN_BUDGET => {
                            left_out.push(plugin);
                        }
                        Ok(objects) => {
                            spent += self.growth(&objects);
                            objects.iter().for_each(|object| self.add(object, false));
                            hosts.extend(objects);
                        }
                        Err(error) => self.open.push(unhardened_module(&error)),
                    }
                }
            }
        }
        self.open.extend(left_out.iter().map(|plugin| {
            OpenKind::UnhardenedModule.item(format!(
                "{} will fail to load: optional modules exceed {} MiB; name it with --module",
                plugin.display(),
                PLUGIN_BUDGET >> 20
            ))
        }));
    }

    /// The size of those files that the plan lacks.
    fn growth(&self, objects: &[Object]) -> u64 {
        let new = objects.iter().filter(|object| !self.modules.contains_key(&object.path));
        new.filter_map(|it| self.root.open(&it.path).ok()?.metadata().ok()).map(|it| it.len()).sum()
    }
}

/// The modules that the user named, with their libraries. A folder stands for those at any depth in it.
pub fn named_modules(
    linker: &Linker,
    process: &Process,
    named: &[PathBuf],
) -> Result<Vec<Object>, Error> {
    let mut objects = Vec::new();
    for path in named {
        let within = plugins::within(linker.root(), path);
        for file in if within.is_empty() { std::slice::from_ref(path) } else { &within } {
            objects.extend(linker.load(process, file)?);
        }
    }
    Ok(objects)
}

pub(super) fn unhardened_program(program: &Path, reason: &str) -> OpenItem {
    let detail = format!("the child program {} runs unhardened: {reason}", program.display());
    OpenKind::UnhardenedProgram.item(detail)
}

pub(super) fn unhardened_module(cause: &dyn std::error::Error) -> OpenItem {
    OpenKind::UnhardenedModule.item(format!("an optional module will fail to load: {cause}"))
}
