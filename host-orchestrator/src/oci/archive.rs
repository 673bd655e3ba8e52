//! Writes files as a tar archive: a whole tree for a guest, or a new layer.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tar::{EntryType, Header};

use super::layer::EXTENDED_ATTRIBUTE;
use super::tree::{Kind, Node, Tree};
use crate::system::interrupt;

impl Tree {
    pub fn write_archive(&self, out: impl Write) -> io::Result<()> {
        write(self.nodes(), out)
    }
}

/// Files to lay over an image. Paths are absolute and free of symbolic links.
pub struct LayerBuilder<'a> {
    base: &'a Tree,
    nodes: BTreeMap<PathBuf, Node>,
}

impl<'a> LayerBuilder<'a> {
    pub fn over(base: &'a Tree) -> Self {
        Self { base, nodes: BTreeMap::new() }
    }

    /// The file's folders come along as they are, or container engines would reset their owners.
    pub fn add(&mut self, path: &Path, node: Node) {
        for parent in path.ancestors().skip(1).filter(|it| it.parent().is_some()) {
            let folder = self.base.node(parent).cloned();
            self.nodes.insert(parent.into(), folder.unwrap_or(Node::public(Kind::Folder)));
        }
        self.nodes.insert(path.into(), node);
    }

    pub(super) fn write(&self, out: impl Write) -> io::Result<()> {
        write(self.nodes.iter().map(|(path, node)| (path.as_path(), node)), out)
    }
}

fn write<'a>(nodes: impl Iterator<Item = (&'a Path, &'a Node)>, out: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(out);
    let mut first_names = HashMap::new();
    for (path, Node { kind, attributes }) in nodes {
        interrupt::check().map_err(io::Error::other)?;
        let path = path.strip_prefix("/").unwrap_or(path);
        let mut header = Header::new_gnu();
        header.set_mode(attributes.mode);
        header.set_uid(attributes.uid);
        header.set_gid(attributes.gid);
        header.set_mtime(attributes.modified);
        header.set_size(0);
        match kind {
            Kind::Folder | Kind::Fifo => {
                let is_fifo = *kind == Kind::Fifo;
                header.set_entry_type(if is_fifo { EntryType::Fifo } else { EntryType::Directory });
                archive.append_data(&mut header, path, io::empty())?;
            }
            Kind::Symlink(target) => {
                header.set_entry_type(EntryType::Symlink);
                archive.append_link(&mut header, path, target)?;
            }
            Kind::File(contents) if first_names.contains_key(contents) => {
                header.set_entry_type(EntryType::Link);
                archive.append_link(&mut header, path, first_names[contents])?;
            }
            Kind::File(contents) => {
                first_names.insert(contents, path);
                let keyed = |(name, value)| (format!("{EXTENDED_ATTRIBUTE}{name}"), value);
                let records: Vec<(_, &Vec<u8>)> = attributes.extended.iter().map(keyed).collect();
                archive.append_pax_extensions(records.iter().map(|it| (&*it.0, &it.1[..])))?;
                let file = File::open(contents)?;
                header.set_entry_type(EntryType::Regular);
                header.set_size(file.metadata()?.len());
                archive.append_data(&mut header, path, file)?;
            }
        }
    }
    archive.into_inner()?.flush()
}
