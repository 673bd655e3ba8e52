//! How a hardened ELF file describes its translated code.

use core::ops::Range;

use crate::layout::{ARENA, PAGE, SHADOW_BASE};

/// The branch table's entry for address `a` is the `i32` where the mask of
/// `[4 * a + BRANCH_TABLE_DISPLACEMENT]` would be.
/// It holds the distance from `a` to its translation, or zero where there is none.
pub const BRANCH_TABLE_DISPLACEMENT: i64 = -(LOW_CODE_END as i64) * 4;

/// The entries of code below this address lie before the shadow. Non-PIE programs go here.
pub const LOW_CODE_END: u64 = (1 << 29) - PAGE;

/// The entries of code from this address on lie after the shadow. All other modules go here.
pub const HIGH_CODE_START: u64 = ARENA.end / 2;

pub const fn branch_table_entry(address: u64) -> u64 {
    SHADOW_BASE.wrapping_add(address.wrapping_mul(4)).wrapping_add_signed(BRANCH_TABLE_DISPLACEMENT)
}

/// The last byte is the version of everything in this crate.
pub const MAGIC: u64 = u64::from_le_bytes(*b"cfxcode\x05");

/// The first bytes of the only executable segment. Addresses are the ELF file's virtual addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub magic: u64,
    /// Where this header is, and where the translated code after it ends.
    pub address: u64,
    pub end: u64,
    /// The page-aligned range of original code that the branch table covers.
    pub original_start: u64,
    pub original_end: u64,
    /// The branch table's page-aligned distance from this header in the file, which `strip` keeps.
    pub branch_table_offset: u64,
    /// The [`Origin`]s, sorted by translated address. See also [`Header::corrections`].
    pub origins_address: u64,
    pub origin_count: u64,
    /// The dynamic section, by which a debugger checks where the file is loaded. Zero if there is none.
    pub dynamic_address: u64,
    /// Read-only pages that optimized code reads without their masks, so they must never get any.
    pub constants_start: u64,
    pub constants_end: u64,
    /// Not zero if the code has scans or linearized runs, which are right only while no other thread runs.
    pub needs_turns: u64,
    /// Not zero if it takes every value for secret, so that a tag says nothing.
    pub masks_everything: u64,
    /// Not zero if it keeps whole `zmm` registers, and may be shown AVX-512.
    pub has_avx512: u64,
    /// How many [`Binding`]s and [`Shortcut`]s there are. See [`Header::links`].
    pub binding_count: u64,
    pub shortcut_count: u64,
}

/// A word that the loader binds to a symbol, and the stub that jumps through it. They are sorted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct Binding {
    pub slot: u32,
    pub stub: u32,
}

/// Where the runtime keeps the way on for a call to a [`Binding`]'s stub: the translation of the word's value
/// while that cannot be written, and else that of the stub.
#[repr(C)]
pub struct Bound {
    pub entry: u64,
    /// The same, or that function's [`Shortcut`].
    pub clean_entry: u64,
}

/// A way into a function for code that knows the stack to be aligned, and the tags of all general registers to
/// be zero. They are sorted.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Shortcut {
    pub function: u32,
    /// From the end of this field.
    pub distance: i32,
}

/// The addresses of the tables that end the translated code.
pub struct Links {
    pub bindings: Range<u64>,
    pub shortcuts: Range<u64>,
    /// One [`Bound`] for each binding, in whole pages that hold no code.
    pub bound: Range<u64>,
}

impl Header {
    pub const SIZE: usize = size_of::<Self>();

    /// `None` if they do not lie within the code.
    pub fn links(&self) -> Option<Links> {
        let before = |end: u64, count: u64, size: usize| {
            Some(end.checked_sub(count.checked_mul(size as u64)?)?..end)
        };
        let bound = before(self.end, self.binding_count, size_of::<Bound>())?;
        let bound = if bound.is_empty() { bound } else { bound.start / PAGE * PAGE..bound.end };
        let shortcuts = before(bound.start, self.shortcut_count, size_of::<Shortcut>())?;
        let bindings = before(shortcuts.start, self.binding_count, size_of::<Binding>())?;
        let alignment = if bound.is_empty() { align_of::<Shortcut>() as u64 } else { PAGE };
        let is_within = self.address <= bindings.start && self.end.is_multiple_of(alignment);
        is_within.then_some(Links { bindings, shortcuts, bound })
    }

    /// The addresses of the tables that follow the origins: a `u16` for each, and the
    /// [`Correction`](crate::tags::Correction)s that those number.
    pub fn corrections(&self) -> (u64, u64) {
        let numbers = self.origins_address + self.origin_count * Origin::SIZE as u64;
        (numbers, (numbers + 2 * self.origin_count).next_multiple_of(16))
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut words = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let header = Self {
            magic: words.next()?,
            address: words.next()?,
            end: words.next()?,
            original_start: words.next()?,
            original_end: words.next()?,
            branch_table_offset: words.next()?,
            origins_address: words.next()?,
            origin_count: words.next()?,
            dynamic_address: words.next()?,
            constants_start: words.next()?,
            constants_end: words.next()?,
            needs_turns: words.next()?,
            masks_everything: words.next()?,
            has_avx512: words.next()?,
            binding_count: words.next()?,
            shortcut_count: words.next()?,
        };
        (header.magic == MAGIC).then_some(header)
    }

    pub fn to_bytes(&self) -> impl Iterator<Item = u8> {
        let words = [
            self.magic,
            self.address,
            self.end,
            self.original_start,
            self.original_end,
            self.branch_table_offset,
            self.origins_address,
            self.origin_count,
            self.dynamic_address,
            self.constants_start,
            self.constants_end,
            self.needs_turns,
            self.masks_everything,
            self.has_avx512,
            self.binding_count,
            self.shortcut_count,
        ];
        words.into_iter().flat_map(u64::to_le_bytes)
    }
}

/// The start of a piece of translated code, and the instruction that it stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub translated: u32,
    /// Below 2 GiB, which leaves a bit for `is_boundary`.
    pub original: u32,
    /// Whether the live registers and all values in memory are here as they are before that instruction.
    pub is_boundary: bool,
}

impl Origin {
    pub const SIZE: usize = 8;

    /// The `original` of a routine that many instructions share. While it runs, the staging page's `link`
    /// is where it will go back to, in the translation of one of them.
    pub const ROUTINE: u32 = 0;

    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let high = self.original | u32::from(self.is_boundary) << 31;
        (u64::from(high) << 32 | u64::from(self.translated)).to_le_bytes()
    }

    fn parse(bytes: &[u8; Self::SIZE]) -> Self {
        let word = u64::from_le_bytes(*bytes);
        let original = (word << 1 >> 33) as u32;
        Self { translated: word as u32, original, is_boundary: word >> 63 != 0 }
    }

    pub fn numbered(table: &[u8], number: u32) -> Option<Self> {
        table.as_chunks().0.get(number as usize).map(Self::parse)
    }

    /// The piece that holds `translated`.
    pub fn find(table: &[u8], translated: u64) -> Option<Self> {
        Self::numbered(table, Self::number_of(table, translated)?)
    }

    pub fn number_of(table: &[u8], translated: u64) -> Option<u32> {
        let is_before = |bytes: &_| u64::from(Self::parse(bytes).translated) <= translated;
        (table.as_chunks().0.partition_point(is_before) as u32).checked_sub(1)
    }
}
