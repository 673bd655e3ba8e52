//! Applies one layer to a tree.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use tar::{Entry, EntryType};

use super::Error;
use super::tree::{Attributes, Kind, Node, Problem, Tree};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";
pub const EXTENDED_ATTRIBUTE: &str = "SCHILY.xattr.";

enum Change {
    Add(Node),
    HardLink(PathBuf),
    /// A device. The container gets its own /dev, and no other device.
    Omit,
}

/// `what` is how messages call the archive.
pub fn apply(tree: &mut Tree, archive: impl Read, what: &str) -> Result<(), Error> {
    let unreadable = Error::reading(what);
    tree.begin_layer();
    for entry in tar::Archive::new(archive).entries().map_err(&unreadable)? {
        let mut entry = entry.map_err(&unreadable)?;
        if entry.header().entry_type().is_pax_global_extensions() {
            continue;
        }
        let path = entry.path().map_err(&unreadable)?.into_owned();
        let change = read_change(tree, &mut entry).map_err(&unreadable)?;
        make(tree, &path, change).map_err(|problem| Error::Entry {
            what: what.into(),
            path,
            problem,
        })?;
    }
    Ok(())
}

fn read_change(tree: &mut Tree, entry: &mut Entry<impl Read>) -> io::Result<Change> {
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    let kind = match entry.header().entry_type() {
        EntryType::Link => return Ok(Change::HardLink(target)),
        EntryType::Char | EntryType::Block => return Ok(Change::Omit),
        EntryType::Symlink => Kind::Symlink(target),
        EntryType::Fifo => Kind::Fifo,
        EntryType::Directory => Kind::Folder,
        // The oldest tar format marks a folder by its name alone.
        _ if entry.path_bytes().ends_with(b"/") => Kind::Folder,
        _ => match tree.store(&mut *entry)? {
            (contents, length) if length == entry.size() => Kind::File(contents),
            _ => return Err(io::ErrorKind::UnexpectedEof.into()),
        },
    };
    let extended = extended_attributes(entry)?;
    let header = entry.header();
    let attributes = Attributes {
        mode: header.mode()? & 0o7777,
        // Some writers leave a zero blank.
        uid: header.uid().unwrap_or(0),
        gid: header.gid().unwrap_or(0),
        modified: header.mtime().unwrap_or(0),
        extended,
    };
    Ok(Change::Add(Node { kind, attributes }))
}

/// File capabilities and the user's own attributes. Others, such as overlayfs's, would steer the guest.
fn extended_attributes(entry: &mut Entry<impl Read>) -> io::Result<BTreeMap<String, Vec<u8>>> {
    let kept = |record: tar::PaxExtension| {
        let name = record.key().ok()?.strip_prefix(EXTENDED_ATTRIBUTE)?;
        (name == "security.capability" || name.starts_with("user."))
            .then(|| (name.into(), record.value_bytes().into()))
    };
    Ok(entry.pax_extensions()?.into_iter().flatten().flatten().filter_map(kept).collect())
}

fn make(tree: &mut Tree, path: &Path, change: Change) -> Result<(), Problem> {
    let Some((folder, name)) = place(tree, path)? else { return Ok(()) };
    match name.as_os_str().as_bytes().strip_prefix(WHITEOUT) {
        Some(OPAQUE) => tree.white_out(&folder, true),
        Some(b"" | b"." | b"..") => return Err(Problem::Escapes),
        Some(hidden) => tree.white_out(&folder.join(OsStr::from_bytes(hidden)), false),
        None => match change {
            Change::Add(node) if node.kind == Kind::Symlink(PathBuf::new()) => {
                return Err(Problem::Dangling);
            }
            Change::Add(node) => tree.insert(folder.join(name), Rc::new(node))?,
            Change::HardLink(target) => {
                let node = place(tree, &target)?.and_then(|(to, it)| tree.shared(&to.join(it)));
                let node = node.filter(|node| node.kind != Kind::Folder);
                tree.insert(folder.join(name), node.ok_or(Problem::Dangling)?)?;
            }
            Change::Omit => tree.white_out(&folder.join(name), false),
        },
    }
    Ok(())
}

/// The real folder and the name of an entry, or nothing for the root itself.
fn place(tree: &Tree, path: &Path) -> Result<Option<(PathBuf, PathBuf)>, Problem> {
    let mut clean = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir if !clean.pop() => return Err(Problem::Escapes),
            _ => {}
        }
    }
    let (Some(folder), Some(name)) = (clean.parent(), clean.file_name()) else { return Ok(None) };
    Ok(Some((tree.resolve(folder)?, name.into())))
}
