//! Writes the plainest form of EROFS: a superblock, all inodes, then each one's data in whole blocks.
//!
//! Debian 12's `mkfs.erofs` reads only folders, where owners and attributes would need privilege.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use cfx_formats::deployment::Disk;

use super::BLOCK;
use crate::oci::{Kind, Node, Tree};

const MAGIC: u32 = 0xe0f5_e1e2;
const SUPERBLOCK_OFFSET: u64 = 1024;

/// An inode's number is its offset in these units.
const INODE_UNIT: u64 = 32;
const INODE_BYTES: u64 = 64;
/// The inode has 64 bytes, and its data is contiguous and not compressed.
const EXTENDED_AND_PLAIN: u16 = 1;
const ENTRY_BYTES: usize = 12;
const LONGEST_NAME: usize = 255;

const XATTR_HEADER_BYTES: usize = 12;
/// Linux has no use for an attribute outside these.
const XATTR_PREFIXES: [(&str, u8); 5] = [
    ("user.", 1),
    ("system.posix_acl_access", 2),
    ("system.posix_acl_default", 3),
    ("trusted.", 4),
    ("security.", 6),
];

struct Inode<'a> {
    node: &'a Node,
    offset: u64,
    links: u32,
    xattrs: Vec<u8>,
    /// A folder's, by name, as indices of inodes.
    entries: BTreeMap<&'a [u8], usize>,
}

/// Returns the number of blocks.
pub fn write(tree: &Tree, file: &mut File) -> io::Result<u64> {
    let root = Node::public(Kind::Folder);
    let (inodes, end) = lay_out(&root, tree)?;
    let mut blocks = end.div_ceil(BLOCK);
    for (index, inode) in inodes.iter().enumerate() {
        file.seek(SeekFrom::Start(blocks * BLOCK))?;
        let size = match &inode.node.kind {
            Kind::File(contents) => io::copy(&mut File::open(contents)?, file)?,
            Kind::Folder => io::copy(&mut &listing(inode, &inodes)[..], file)?,
            Kind::Symlink(target) => io::copy(&mut target.as_os_str().as_bytes(), file)?,
            Kind::Fifo => 0,
        };
        let first_block = if size == 0 { 0 } else { blocks };
        file.write_all_at(&inode.encode(index, size, first_block)?, inode.offset)?;
        blocks += size.div_ceil(BLOCK);
    }
    let superblock: [&[u8]; 7] = [
        &MAGIC.to_le_bytes(),
        &[0; 8],
        &[BLOCK.ilog2() as u8, 0],
        &((inodes[0].offset / INODE_UNIT) as u16).to_le_bytes(),
        &(inodes.len() as u64).to_le_bytes(),
        &[0; 12],
        &fit::<u32>(blocks, "the image")?.to_le_bytes(),
    ];
    file.write_all_at(&superblock.concat(), SUPERBLOCK_OFFSET)?;
    file.set_len(blocks * BLOCK)?;
    Ok(blocks)
}

/// Returns the inodes, the root's first, and the offset of their end.
fn lay_out<'a>(root: &'a Node, tree: &'a Tree) -> io::Result<(Vec<Inode<'a>>, u64)> {
    let (mut inodes, mut end) = (Vec::<Inode>::new(), BLOCK);
    let (mut folders, mut files) = (BTreeMap::<&Path, usize>::new(), BTreeMap::new());
    for (path, node) in [(Path::new("/"), root)].into_iter().chain(tree.nodes()) {
        let index = match &node.kind {
            Kind::File(contents) => *files.entry(contents).or_insert(inodes.len()),
            _ => inodes.len(),
        };
        if index == inodes.len() {
            let (offset, xattrs) = (end, xattrs(node)?);
            end += (INODE_BYTES + xattrs.len() as u64).next_multiple_of(INODE_BYTES);
            inodes.push(Inode { node, offset, links: 0, xattrs, entries: BTreeMap::new() });
        }
        let parent = path.parent().and_then(|it| folders.get(it)).map_or(index, |it| *it);
        let mut link = |folder: usize, name: &'a [u8], target: usize| {
            inodes[folder].entries.insert(name, target);
            inodes[target].links += 1;
        };
        match path.file_name().map(OsStrExt::as_bytes) {
            Some(name) if name.len() > LONGEST_NAME => return Err(too_large("a file's name")),
            Some(name) => link(parent, name, index),
            None => {}
        }
        if node.kind == Kind::Folder {
            folders.insert(path, index);
            link(index, b".", index);
            link(index, b"..", parent);
        }
    }
    Ok((inodes, end))
}

impl Inode<'_> {
    /// As a folder's entry gives it, and as the mode does.
    fn file_type(&self) -> (u8, u32) {
        match self.node.kind {
            Kind::File(_) => (1, libc::S_IFREG),
            Kind::Folder => (2, libc::S_IFDIR),
            Kind::Fifo => (5, libc::S_IFIFO),
            Kind::Symlink(_) => (7, libc::S_IFLNK),
        }
    }

    fn encode(&self, index: usize, size: u64, first_block: u64) -> io::Result<Vec<u8>> {
        let attributes = &self.node.attributes;
        // The header counts as one word.
        let xattr_words =
            self.xattrs.len().checked_sub(XATTR_HEADER_BYTES).map_or(0, |it| it / 4 + 1);
        let fields: [&[u8]; 13] = [
            &EXTENDED_AND_PLAIN.to_le_bytes(),
            &fit::<u16>(xattr_words as u64, "a file's set of attributes")?.to_le_bytes(),
            &(self.file_type().1 | attributes.mode & 0o7777).to_le_bytes(),
            &size.to_le_bytes(),
            &fit::<u32>(first_block, "the image")?.to_le_bytes(),
            &(index as u32 + 1).to_le_bytes(),
            &fit::<u32>(attributes.uid, "a file's user id")?.to_le_bytes(),
            &fit::<u32>(attributes.gid, "a file's group id")?.to_le_bytes(),
            &attributes.modified.to_le_bytes(),
            &[0; 4],
            &self.links.to_le_bytes(),
            &[0; 16],
            &self.xattrs,
        ];
        Ok(fields.concat())
    }
}

/// Each block holds some entries, in order, and then their names.
fn listing(folder: &Inode, inodes: &[Inode]) -> Vec<u8> {
    let (mut bytes, mut rest) = (Vec::new(), &Vec::from_iter(&folder.entries)[..]);
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|(name, _)| {
            used += ENTRY_BYTES + name.len();
            used <= Disk::BLOCK
        });
        let (block, later) = rest.split_at(fitting.count());
        let mut name_offset = block.len() * ENTRY_BYTES;
        bytes.resize(bytes.len().next_multiple_of(Disk::BLOCK), 0);
        for (name, index) in block {
            bytes.extend((inodes[**index].offset / INODE_UNIT).to_le_bytes());
            bytes.extend((name_offset as u16).to_le_bytes());
            bytes.extend([inodes[**index].file_type().0, 0]);
            name_offset += name.len();
        }
        block.iter().for_each(|(name, _)| bytes.extend(**name));
        rest = later;
    }
    bytes
}

fn xattrs(node: &Node) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (name, value) in &node.attributes.extended {
        let split = |(prefix, index): (&str, u8)| Some((index, name.strip_prefix(prefix)?));
        let Some((index, name)) = XATTR_PREFIXES.into_iter().find_map(split) else { continue };
        bytes.resize(bytes.len().max(XATTR_HEADER_BYTES), 0);
        bytes.extend([fit(name.len() as u64, "an attribute's name")?, index]);
        bytes.extend(fit::<u16>(value.len() as u64, "an attribute's value")?.to_le_bytes());
        bytes.extend([name.as_bytes(), value].concat());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    Ok(bytes)
}

fn fit<T: TryFrom<u64>>(value: u64, what: &str) -> io::Result<T> {
    value.try_into().map_err(|_| too_large(what))
}

fn too_large(what: &str) -> io::Error {
    io::Error::other(format!("{what} is too large for the guest's file system"))
}
