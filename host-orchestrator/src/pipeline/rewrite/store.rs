//! Rewrites a plan's modules into `lib/`, and writes its launchers into `bin/` and their drift log.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use cfx_formats::drift::{Drift, ModuleDrift};
use cfx_formats::profile::{ModuleProfile, Profile, sha256_hex};
use cfx_formats::report::{ModuleReport, OpenItem};
use cfx_formats::settings::Masking;
use cfx_rewriter::{LauncherModule, LauncherSpec, Sources};

use super::cache::Cache;
use super::statistics::{by_function, unmasked_stores};
use crate::pipeline::plan::{Plan, unhardened_module, unhardened_program};
use crate::symbols;
use crate::system::interrupt::{self, Interrupted};
use crate::terminal::progress::Step;

const MODULES: &str = "lib";
pub const LAUNCHERS: &str = "bin";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("{path}: {cause}")]
    Rewrite { path: PathBuf, cause: cfx_rewriter::Error },
    #[error("cannot write {path}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

/// The hardened files. Their paths are relative to the folder that holds them.
#[derive(Debug, Default)]
pub struct Store {
    pub modules: Vec<ModuleReport>,
    /// By the original program's path, free of symbolic links.
    pub launchers: BTreeMap<PathBuf, PathBuf>,
    pub open: Vec<OpenItem>,
    /// What the rewriter was given for each module, and what it answered.
    made: BTreeMap<PathBuf, (Option<ModuleProfile>, Findings)>,
}

/// What to write, and where.
pub struct Job<'a> {
    pub plan: &'a Plan,
    pub profile: &'a Profile,
    pub masking: &'a Masking,
    pub sources: &'a Sources,
    pub folder: &'a Path,
    /// The folder's absolute path at run time, so that a launcher works from anywhere. With `None`
    /// launchers stay in `bin/`, and the folder can move.
    pub seen_as: Option<&'a Path>,
    pub cache: Option<&'a Cache>,
    /// What is in the folder already, for the same plan and masking.
    pub last: Option<&'a Store>,
}

/// With the addresses of the secret stores.
type Findings = (ModuleReport, Vec<OpenItem>, Vec<u64>);
type Rewritten = Result<Findings, Error>;

impl Store {
    pub fn write(job: &Job) -> Result<Self, Error> {
        let step = Step::start(format_args!("Rewriting {} modules", job.plan.modules.len()));
        let mut store = Self { open: job.plan.open.clone(), ..Self::default() };
        let outcomes = job.rewrite_all(&step);
        job.cache.into_iter().for_each(Cache::trim);
        for (path, outcome) in outcomes {
            match outcome {
                Ok(findings) => {
                    let (module, open, _) = findings.clone();
                    store.made.insert(path.into(), (job.profile_of(path).cloned(), findings));
                    store.open.extend(open);
                    store.modules.push(module);
                }
                Err(error @ Error::Rewrite { .. }) if !job.plan.modules[path].required => {
                    store.open.push(unhardened_module(&error));
                }
                Err(error) => return Err(error),
            }
        }
        store.name_launchers(job.plan);
        store.write_launchers(job)?;
        store.write_drift_log(job)?;
        step.finish();
        Ok(store)
    }

    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.launchers.values().chain(self.modules.iter().map(|module| &module.file))
    }

    /// Apart from rewriting, whose results are cached, since names can come from other files.
    pub fn name_functions(&mut self, names: &mut symbols::Names) {
        for module in &mut self.modules {
            if let Some((Some(profile), (_, _, stores))) = self.made.get(&module.path) {
                module.functions = by_function(profile, stores, names);
            }
        }
    }

    fn index(&self, path: &Path) -> Option<usize> {
        self.modules.iter().position(|module| module.path == path)
    }

    fn name_launchers(&mut self, plan: &Plan) {
        let mut names = Names::default();
        for process in &plan.programs {
            let program = &process.program;
            if let Some(lacking) = process.objects().find(|it| self.index(&it.path).is_none()) {
                let reason = format!("{} cannot be rewritten", lacking.path.display());
                self.open.push(unhardened_program(&program.path, &reason));
            } else {
                let name = || names.unique(LAUNCHERS, &program.opened_as);
                self.launchers.entry(program.path.clone()).or_insert_with(name);
            }
        }
    }

    fn write_drift_log(&self, job: &Job) -> Result<(), Error> {
        let describe = |module: &ModuleReport| ModuleDrift {
            path: module.path.clone(),
            sha256: module.sha256.clone(),
            protected: job.profile_of(&module.path).map(|it| it.drift.clone()).unwrap_or_default(),
            ..ModuleDrift::default()
        };
        let path = job.folder.join(Drift::LOG_NAME);
        let log = Drift::empty_log(self.modules.iter().map(describe).collect());
        log.map_err(io::Error::other)
            .and_then(|log| fs::create_dir_all(job.folder).and_then(|()| fs::write(&path, log)))
            .map_err(|cause| Error::Write { path, cause })
    }

    fn write_launchers(&self, job: &Job) -> Result<(), Error> {
        let base = job.seen_as.unwrap_or(Path::new(".."));
        let describe = |module: &ModuleReport| {
            let aliases = &job.plan.modules[&module.path].aliases;
            LauncherModule {
                original_paths: [&module.path].into_iter().chain(aliases).cloned().collect(),
                file_name: file_name(&module.file),
                launcher: self.launchers.get(&module.path).map(|file| base.join(file)),
            }
        };
        for process in &job.plan.programs {
            let path = &process.program.path;
            let (Some(file), Some(program)) = (self.launchers.get(path), self.index(path)) else {
                continue;
            };
            let launcher = cfx_rewriter::launcher(&LauncherSpec {
                store: base.join(MODULES),
                program,
                interpreter: process.interpreter.as_ref().and_then(|it| self.index(&it.path)),
                cpu_features: job.profile.cpu_features,
                modules: self.modules.iter().map(describe).collect(),
                drift_log: Some(base.join(Drift::LOG_NAME)),
                sources: job.sources.clone(),
            });
            job.save(
                file,
                &launcher.map_err(|cause| Error::Rewrite { path: path.clone(), cause })?,
            )?;
        }
        Ok(())
    }
}

impl Job<'_> {
    fn profile_of(&self, path: &Path) -> Option<&ModuleProfile> {
        self.profile.modules.iter().find(|module| module.path == path)
    }

    fn rewrite_all(&self, step: &Step) -> BTreeMap<&Path, Rewritten> {
        let mut names = Names::default();
        let paths = self.plan.modules.keys().map(PathBuf::as_path);
        let mut queue: Vec<_> = paths.map(|path| (path, names.unique(MODULES, path))).collect();
        // Largest first, so that no thread starts a long module when the others are nearly done.
        queue.sort_by_cached_key(|(path, _)| {
            Reverse(self.plan.root.open(path).and_then(|it| it.metadata()).map_or(0, |it| it.len()))
        });
        let next = AtomicUsize::new(0);
        let work = || {
            let mut done = Vec::new();
            while let Some((path, file)) = queue.get(next.fetch_add(1, Ordering::Relaxed)) {
                done.push((*path, self.rewrite(path, file, step)));
            }
            done
        };
        thread::scope(|scope| {
            let count = thread::available_parallelism().map_or(1, usize::from);
            let workers: Vec<_> = (0..count).map(|_| scope.spawn(work)).collect();
            let joined = workers.into_iter().map(thread::ScopedJoinHandle::join);
            joined
                .flat_map(|done| done.unwrap_or_else(|it| std::panic::resume_unwind(it)))
                .collect()
        })
    }

    fn rewrite(&self, path: &Path, file: &Path, step: &Step) -> Rewritten {
        interrupt::check()?;
        let profile = self.profile_of(path);
        let made = self.last.and_then(|last| last.made.get(path));
        if let Some((_, findings)) = made.filter(|(given, _)| given.as_ref() == profile) {
            return Ok(findings.clone());
        }
        if profile.is_some() {
            step.update(path.display());
        }
        let original =
            self.plan.root.read(path).map_err(|cause| Error::Read { path: path.into(), cause })?;
        let sha256 = sha256_hex(&original);
        let inputs = (path, file, &sha256, profile, self.masking);
        let entry = self.cache.and_then(|cache| Some((cache, cache.key(&inputs)?)));
        if let Some((findings, elf)) = entry.as_ref().and_then(|(cache, key)| cache.get(key)) {
            return self.save(file, &elf).map(|()| findings);
        }
        let hardened = cfx_rewriter::rewrite(&original, profile, self.masking)
            .map_err(|cause| Error::Rewrite { path: path.into(), cause })?;
        self.save(file, &hardened.elf)?;
        let statistics = hardened.statistics;
        let report = ModuleReport {
            path: path.into(),
            sha256,
            file: file.into(),
            profiled: profile.is_some(),
            original_bytes: original.len() as u64,
            hardened_bytes: hardened.elf.len() as u64,
            instructions: statistics.instructions,
            secret_stores: statistics.secret_stores.len() as u64,
            functions: Vec::new(),
            precautionary_stores: 0,
            closings: statistics.closings,
        };
        let findings = (report, unmasked_stores(path, statistics.open), statistics.secret_stores);
        if let Some((cache, key)) = entry {
            cache.put(&key, &findings, &hardened.elf);
        }
        Ok(findings)
    }

    fn save(&self, file: &Path, elf: &[u8]) -> Result<(), Error> {
        let path = self.folder.join(file);
        let mut options = fs::File::options();
        options.write(true).create(true).truncate(true).mode(0o755);
        fs::create_dir_all(path.with_file_name(""))
            .and_then(|()| options.open(&path)?.write_all(elf))
            .map_err(|cause| Error::Write { path, cause })
    }
}

/// Keeps apart files of one name from different folders.
#[derive(Default)]
struct Names(BTreeSet<String>);

impl Names {
    fn unique(&mut self, folder: &str, original: &Path) -> PathBuf {
        let mut name = file_name(original);
        let mut copies = 1;
        while !self.0.insert(name.clone()) {
            copies += 1;
            name = format!("{}-{copies}", file_name(original));
        }
        Path::new(folder).join(name)
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
