//! Decides which files to rewrite and which programs get a launcher.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use cfx_formats::profile::{ModuleProfile, Profile};
use cfx_formats::report::{OpenItem, OpenKind};

use super::linking::{Error, Linker, Object, Process};
use super::plugins;
use super::root::Root;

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
    pub fn new(linker: &Linker, programs: &[Process], profile: &Profile) -> Result<Self, Error> {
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
        plan.add_plugins(linker, &loaded);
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
    /// Only a hardened process starts another hardened one. So if any child held a secret, the
    /// others are hardened too: a shell or a wrapper may stand between.
    fn add_children(&mut self, linker: &Linker, profile: &Profile) -> BTreeSet<PathBuf> {
        let is_child = |module: &&ModuleProfile| {
            module.program && !self.programs.iter().any(|ours| ours.program.path == module.path)
        };
        let children: Vec<_> = profile.modules.iter().filter(is_child).collect();
        let any_held_secrets = children.iter().any(|child| child.program_held_secrets);
        let mut libraries = BTreeSet::new();
        for child in children {
            let process = linker.preflight(&child.path);
            let objects = process.iter().flat_map(Process::objects);
            libraries.extend(objects.map(|object| object.path.clone()));
            match process {
                Ok(process) if any_held_secrets => {
                    process.objects().for_each(|object| self.add(object, false));
                    self.programs.push(process);
                }
                Err(error) if child.program_held_secrets => {
                    let reason = format!("it held a secret, but {error}");
                    self.open.push(unhardened_program(&child.path, &reason));
                }
                _ => self.open.push(unhardened_program(&child.path, "it held no secret")),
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

    /// Adds what the programs' libraries and `loaded` may load, and what that may load in turn.
    fn add_plugins(&mut self, linker: &Linker, loaded: &[Object]) {
        let mut tried = BTreeSet::new();
        for process in self.programs.clone() {
            let mut hosts: VecDeque<_> = process.libraries.iter().chain(loaded).cloned().collect();
            while let Some(host) = hosts.pop_front() {
                for plugin in plugins::of(linker, &process, &host) {
                    if !tried.insert(plugin.clone()) {
                        continue;
                    }
                    match linker.load(&process, &plugin) {
                        Ok(objects) => {
                            objects.iter().for_each(|object| self.add(object, false));
                            hosts.extend(objects);
                        }
                        Err(error) => self.open.push(unhardened_module(&error)),
                    }
                }
            }
        }
    }
}

pub(super) fn unhardened_program(program: &Path, reason: &str) -> OpenItem {
    let detail = format!("the child program {} runs unhardened: {reason}", program.display());
    OpenKind::UnhardenedProgram.item(detail)
}

pub(super) fn unhardened_module(cause: &dyn std::error::Error) -> OpenItem {
    OpenKind::UnhardenedModule.item(format!("an optional module will fail to load: {cause}"))
}
