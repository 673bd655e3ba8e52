//! An image's file system, as a table.
//!
//! Layers change only the table, and contents go to numbered files. So no name from an image reaches
//! this machine's file system while it could still lead anywhere, and owners need no privilege.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use super::Error;

/// The kernel's own limits.
const MOST_LINKS: usize = 40;
const LONGEST_PATH: usize = 4095;

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("leads outside the image")]
    Escapes,
    #[error("has too long a path")]
    TooLong,
    #[error("lies behind a loop of symbolic links")]
    Loop,
    #[error("lies below something that is not a folder")]
    NotInFolder,
    #[error("is a link to nothing")]
    Dangling,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub kind: Kind,
    pub attributes: Attributes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Folder,
    /// Where the contents are on this machine. Hard links to one file share the place.
    File(PathBuf),
    Symlink(PathBuf),
    Fifo,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    pub mode: u32,
    pub uid: u64,
    pub gid: u64,
    pub modified: u64,
    pub extended: BTreeMap<String, Vec<u8>>,
}

impl Node {
    /// Root's, and open to all for reading and running.
    pub fn public(kind: Kind) -> Self {
        Self { kind, attributes: Attributes { mode: 0o755, ..Attributes::default() } }
    }
}

struct Entry {
    node: Rc<Node>,
    /// The last layer that wrote this entry or one below it.
    layer: usize,
}

pub struct Tree {
    /// By absolute path. Every entry's parent is a folder in the table, or the root.
    entries: BTreeMap<PathBuf, Entry>,
    layer: usize,
    store: PathBuf,
    stored_files: usize,
}

impl Tree {
    pub(super) fn new(store: &Path) -> Result<Self, Error> {
        fs::create_dir_all(store).map_err(Error::writing(store))?;
        Ok(Self { entries: BTreeMap::new(), layer: 0, store: store.into(), stored_files: 0 })
    }

    /// Parents come before what they hold.
    pub fn nodes(&self) -> impl Iterator<Item = (&Path, &Node)> {
        self.entries.iter().map(|(path, entry)| (path.as_path(), &*entry.node))
    }

    /// `path` is absolute and has no symbolic link among its folders.
    pub fn node(&self, path: &Path) -> Option<&Node> {
        self.entries.get(path).map(|entry| &*entry.node)
    }

    /// Where this machine holds the regular file that `path` leads to.
    pub fn contents(&self, path: &Path) -> Option<&Path> {
        match &self.node(&self.resolve(path).ok()?)?.kind {
            Kind::File(contents) => Some(contents),
            _ => None,
        }
    }

    /// Follows every symbolic link, as a process confined to the tree would. The result need not exist.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf, Problem> {
        let mut resolved = PathBuf::from("/");
        let mut pending: Vec<_> = path.components().rev().collect();
        let mut links = 0;
        while let Some(part) = pending.pop() {
            match part {
                Component::ParentDir => drop(resolved.pop()),
                Component::CurDir => {}
                _ => resolved.push(part),
            }
            if resolved.as_os_str().len() > LONGEST_PATH {
                return Err(Problem::TooLong);
            }
            if let Some(Node { kind: Kind::Symlink(target), .. }) = self.node(&resolved) {
                links += 1;
                if links > MOST_LINKS {
                    return Err(Problem::Loop);
                }
                resolved.pop();
                pending.extend(target.components().rev());
            }
        }
        Ok(resolved)
    }

    /// Makes a folder that a container is promised, such as its working folder, if the image lacks it.
    pub fn ensure_folder(&mut self, path: &Path) -> Result<(), Error> {
        let ensured = self.resolve(path).and_then(|real| match self.node(&real) {
            None if real.parent().is_some() => {
                self.insert(real, Rc::new(Node::public(Kind::Folder)))
            }
            _ => Ok(()),
        });
        let what = "its configuration".into();
        ensured.map_err(|problem| Error::Entry { what, path: path.into(), problem })
    }

    /// The memory that the files take in a tmpfs.
    pub fn footprint(&self) -> u64 {
        const PAGE: u64 = 4096;
        let size = |entry: &Entry| match &entry.node.kind {
            Kind::File(file) => {
                fs::metadata(file).map_or(0, |it| it.len()) / Rc::strong_count(&entry.node) as u64
            }
            _ => 0,
        };
        self.entries.values().map(|entry| size(entry) + PAGE).sum()
    }

    /// Makes the new folder `root` look like the image, for reading. Its files are the caller's own,
    /// and of their modes only the right to execute is kept.
    pub fn materialize(&self, root: &Path) -> Result<(), Error> {
        fs::create_dir(root).map_err(Error::writing(root))?;
        self.nodes().try_for_each(|(path, node)| {
            let place = root.join(path.strip_prefix("/").unwrap_or(path));
            let mode = if node.attributes.mode & 0o111 == 0 { 0o600 } else { 0o700 };
            match &node.kind {
                Kind::Folder => fs::create_dir(&place),
                Kind::File(contents) => fs::hard_link(contents, &place)
                    .or_else(|_| fs::copy(contents, &place).map(drop))
                    .and_then(|()| fs::set_permissions(&place, Permissions::from_mode(mode))),
                Kind::Symlink(target) => symlink(target, &place),
                Kind::Fifo => Ok(()),
            }
            .map_err(Error::writing(place))
        })
    }

    pub(super) fn begin_layer(&mut self) {
        self.layer += 1;
    }

    /// Returns the place of the contents, and their length.
    pub(super) fn store(&mut self, mut contents: impl Read) -> io::Result<(PathBuf, u64)> {
        self.stored_files += 1;
        let file = self.store.join(self.stored_files.to_string());
        let length = io::copy(&mut contents, &mut File::create_new(&file)?)?;
        Ok((file, length))
    }

    pub(super) fn shared(&self, path: &Path) -> Option<Rc<Node>> {
        self.entries.get(path).map(|entry| Rc::clone(&entry.node))
    }

    /// A folder over a folder keeps what it holds. Anything else replaces what was there.
    pub(super) fn insert(&mut self, path: PathBuf, node: Rc<Node>) -> Result<(), Problem> {
        let layer = self.layer;
        let parents: Vec<_> = path.ancestors().skip(1).filter(|it| it.parent().is_some()).collect();
        for parent in parents.into_iter().rev() {
            let implied = || Entry { node: Rc::new(Node::public(Kind::Folder)), layer };
            let entry = self.entries.entry(parent.into()).or_insert_with(implied);
            if entry.node.kind != Kind::Folder {
                return Err(Problem::NotInFolder);
            }
            entry.layer = layer;
        }
        if node.kind != Kind::Folder {
            self.remove(&path, |_, _| true);
        }
        self.entries.insert(path, Entry { node, layer });
        Ok(())
    }

    /// Removes what earlier layers put below `path` and, unless it is to `stay`, at `path`.
    pub(super) fn white_out(&mut self, path: &Path, stay: bool) {
        let current = self.layer;
        self.remove(path, |found, layer| layer < current && !(stay && found == path));
    }

    fn remove(&mut self, top: &Path, goes: impl Fn(&Path, usize) -> bool) {
        let below = self.entries.range(top.to_owned()..).take_while(|it| it.0.starts_with(top));
        let going = below.filter(|(path, entry)| goes(path, entry.layer));
        for path in going.map(|(path, _)| path.clone()).collect::<Vec<_>>() {
            self.entries.remove(&path);
        }
    }
}
