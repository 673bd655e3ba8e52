//! The kernel's list of this process's mappings.

use core::ops::Range;

use super::linux;
use crate::commons::inode_key;

pub struct Mapping<'a> {
    pub addresses: Range<u64>,
    pub is_writable: bool,
    pub is_executable: bool,
    pub is_shared: bool,
    pub offset: u64,
    /// Stands for the device and the inode.
    pub object: u64,
    pub path: &'a [u8],
}

/// In the order of their addresses. Fails while the process has no descriptor to spare.
pub fn for_each(visit: impl FnMut(Mapping)) -> Option<()> {
    let list = linux::read_proc(c"thread-self/maps")?;
    list.split(|&byte| byte == b'\n').filter_map(parse).for_each(visit);
    Some(())
}

/// A line is `START-END PERMISSIONS OFFSET MAJOR:MINOR INODE   PATH`.
fn parse(line: &[u8]) -> Option<Mapping<'_>> {
    let number =
        |digits, radix| u64::from_str_radix(core::str::from_utf8(digits).ok()?, radix).ok();
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut bounds = fields.next()?.split(|&byte| byte == b'-').map(|it| number(it, 16));
    let &[_, write, execute, sharing] = fields.next()? else { return None };
    let offset = number(fields.next()?, 16)?;
    let mut device = fields.next()?.split(|&byte| byte == b':').map(|it| number(it, 16));
    let (inode, path) = (number(fields.next()?, 10)?, fields.next()?.trim_ascii_start());
    // A System V segment shows its id as its inode, on the device of all other anonymous memory.
    let is_segment = path.starts_with(b"/SYSV");
    let device = u64::from(is_segment) << 63 | device.next()?? << 32 | device.next()??;
    Some(Mapping {
        addresses: bounds.next()??..bounds.next()??,
        is_writable: write == b'w',
        is_executable: execute == b'x',
        is_shared: sharing == b's',
        offset,
        object: inode_key(device, inode),
        path,
    })
}
