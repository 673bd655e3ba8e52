//! Finds the libraries that the dynamic loader would load, without running it.

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cfx_rewriter::Linkage;

use super::search_path::{Loader, SystemPaths};
use crate::system::root::Root;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{path}: {cause}")]
    Unsupported { path: PathBuf, cause: cfx_rewriter::Error },
    #[error("{needed_by} needs the library {name}, which is missing")]
    MissingLibrary { name: String, needed_by: PathBuf },
    #[error("{program} needs the loader {loader}, which is missing")]
    MissingLoader { loader: PathBuf, program: PathBuf },
}

/// An ELF file that the rewriter accepts.
#[derive(Clone, Debug)]
pub struct Object {
    /// Free of symbolic links.
    pub path: PathBuf,
    /// The path that the loader or the kernel is given for it.
    pub opened_as: PathBuf,
    pub soname: Option<String>,
    needed: Vec<String>,
    /// Searched for this object's libraries and for theirs.
    rpath: Vec<PathBuf>,
    /// Searched for this object's libraries only.
    runpath: Vec<PathBuf>,
}

/// A program and all that is loaded before it starts.
#[derive(Clone, Debug)]
pub struct Process {
    pub program: Object,
    pub interpreter: Option<Object>,
    pub libraries: Vec<Object>,
    pub(super) loader: Loader,
}

impl Process {
    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        [&self.program].into_iter().chain(&self.interpreter).chain(&self.libraries)
    }
}

pub struct Linker {
    root: Root,
    library_path: String,
    system: SystemPaths,
}

impl Linker {
    /// `library_path` is the program's `LD_LIBRARY_PATH`.
    pub fn new(root: Root, library_path: Option<&str>) -> Self {
        let library_path = library_path.unwrap_or_default().replace(';', ":");
        Self { system: SystemPaths::of(&root), root, library_path }
    }

    pub fn root(&self) -> &Root {
        &self.root
    }

    /// Refuses a program that cannot be rewritten, or whose libraries cannot or are missing.
    pub fn preflight(&self, program: &Path) -> Result<Process, Error> {
        let (program, interpreter) = self.inspect(program, true)?;
        let loader = interpreter.as_deref().map_or(Loader::Glibc, Loader::of);
        let interpreter = match interpreter {
            Some(loader) if self.root.canonical(&loader).is_err() => {
                return Err(Error::MissingLoader { loader, program: program.opened_as });
            }
            Some(loader) => Some(self.library(&loader)?),
            None => None,
        };
        let mut process = Process { program, interpreter, libraries: Vec::new(), loader };
        process.libraries = self.dependencies(&process, &process.program)?;
        Ok(process)
    }

    pub fn library(&self, path: &Path) -> Result<Object, Error> {
        Ok(self.inspect(path, false)?.0)
    }

    /// What `dlopen(path)` would add to `process`, that file first.
    pub fn load(&self, process: &Process, path: &Path) -> Result<Vec<Object>, Error> {
        let mut object = self.library(path)?;
        object.rpath.extend_from_slice(&process.program.rpath);
        let dependencies = self.dependencies(process, &object)?;
        Ok([object].into_iter().chain(dependencies).collect())
    }

    /// Where the loader of `process` finds the library `name` when `requester` asks for it.
    pub fn find(&self, process: &Process, requester: &Object, name: &str) -> Option<PathBuf> {
        if name.contains('/') {
            let path = expand(name, &requester.opened_as);
            return Some(self.root.absolute(&path)).filter(|path| self.is_loadable(path));
        }
        let environment = folders(&[&self.library_path], &process.program.path);
        let inherited = if requester.runpath.is_empty() { &requester.rpath[..] } else { &[] };
        let order: [&[PathBuf]; 3] = match process.loader {
            Loader::Glibc => [inherited, &environment, &requester.runpath],
            Loader::Musl => [&environment, &requester.runpath, &requester.rpath],
        };
        let own = order.into_iter().flatten().map(|folder| self.root.absolute(&folder.join(name)));
        own.chain(self.system.candidates(process.loader, name)).find(|path| self.is_loadable(path))
    }

    /// Breadth first, like the loader: the order decides whose search path finds a shared library.
    fn dependencies(&self, process: &Process, first: &Object) -> Result<Vec<Object>, Error> {
        let mut loaded: BTreeSet<String> =
            process.objects().chain([first]).filter_map(|object| object.soname.clone()).collect();
        let mut found = Vec::new();
        let mut queue = VecDeque::from([first.clone()]);
        while let Some(requester) = queue.pop_front() {
            for name in &requester.needed {
                if loaded.contains(name) || process.loader.provides(name) {
                    continue;
                }
                let path = self.find(process, &requester, name).ok_or_else(|| {
                    let needed_by = requester.opened_as.clone();
                    Error::MissingLibrary { name: name.clone(), needed_by }
                })?;
                let mut library = self.library(&path)?;
                library.rpath.extend_from_slice(&requester.rpath);
                if process.loader == Loader::Musl {
                    library.rpath.extend_from_slice(&requester.runpath);
                }
                loaded.extend(library.soname.iter().chain([name]).cloned());
                queue.push_back(library.clone());
                found.push(library);
            }
        }
        Ok(found)
    }

    /// The object, and the interpreter that it asks for.
    fn inspect(&self, path: &Path, is_program: bool) -> Result<(Object, Option<PathBuf>), Error> {
        let unreadable = |cause| Error::Unreadable { path: path.into(), cause };
        let canonical = self.root.canonical(path).map_err(unreadable)?;
        let bytes = self.root.read(&canonical).map_err(unreadable)?;
        let Linkage { interpreter, soname, needed, rpath, runpath, .. } =
            cfx_rewriter::inspect(&bytes)
                .map_err(|cause| Error::Unsupported { path: path.into(), cause })?;
        let opened_as = self.root.absolute(path);
        // The loader learns a program's place from the kernel, and a library's from its own search.
        let place = if is_program { &canonical } else { &opened_as };
        let runpath = folders(&runpath, place);
        let rpath = if runpath.is_empty() { folders(&rpath, place) } else { Vec::new() };
        Ok((Object { path: canonical, opened_as, soname, needed, rpath, runpath }, interpreter))
    }

    /// The loader passes over another architecture's library, and stops at any other file.
    fn is_loadable(&self, path: &Path) -> bool {
        const CLASS_64: u8 = 2;
        const MACHINE_X86_64: [u8; 2] = [62, 0];
        let Ok(mut file) = self.root.open(path) else { return false };
        let mut header = [0; 20];
        file.read_exact(&mut header).is_err()
            || !header.starts_with(b"\x7fELF")
            || (header[4] == CLASS_64 && header.ends_with(&MACHINE_X86_64))
    }
}

/// The folders in colon-separated `lists`, which belong to the file at `place`.
fn folders(lists: &[impl AsRef<str>], place: &Path) -> Vec<PathBuf> {
    let lists = lists.iter().map(AsRef::as_ref).filter(|list| !list.is_empty());
    lists.flat_map(|list| list.split(':')).map(|folder| expand(folder, place)).collect()
}

fn expand(path: &str, place: &Path) -> PathBuf {
    let origin = place.parent().unwrap_or(place).to_string_lossy();
    let tokens = [("LIB", "lib/x86_64-linux-gnu"), ("PLATFORM", "x86_64"), ("ORIGIN", &origin)];
    let replace = |path: String, (token, value): (&str, &str)| {
        path.replace(&format!("${{{token}}}"), value).replace(&format!("${token}"), value)
    };
    tokens.into_iter().fold(path.to_owned(), replace).into()
}
