//! A guest's RAM, mapped from the file that backs it, and the blocks that change in it.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::{io, ptr};

use anyhow::{Result, ensure};

use crate::registers::Registers;

/// What SEV-SNP encrypts as a unit.
pub const BLOCK: u64 = 16;
pub const PAGE: u64 = 4096;

const PAGE_BYTES: usize = PAGE as usize;
const PRESENT: u64 = 1;
const LARGE: u64 = 0x80;
const FRAME_BITS: u64 = 0x000f_ffff_ffff_f000;

/// The guest writes to the mapping, so no reference into it is ever formed.
pub struct Ram {
    base: *mut u8,
    size: u64,
    /// The contents as last looked at.
    shadow: Vec<u8>,
    /// The pages that have changed since [`Ram::forget`].
    busy: BTreeSet<u64>,
}

impl Ram {
    pub(crate) fn map(path: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let size = file.metadata()?.len();
        let (length, access) = (size as usize, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
        let base = unsafe {
            libc::mmap(ptr::null_mut(), length, access, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        ensure!(base != libc::MAP_FAILED, "cannot map RAM: {}", io::Error::last_os_error());
        Ok(Self { base: base.cast(), size, shadow: vec![0; length], busy: BTreeSet::new() })
    }

    pub fn read<const N: usize>(&self, address: u64) -> [u8; N] {
        // SAFETY: `at` checks the bounds, and bytes need no alignment.
        unsafe { self.at(address, N).cast::<[u8; N]>().read_volatile() }
    }

    /// One aligned access, so that a running guest's write is seen whole.
    pub fn word(&self, address: u64) -> u64 {
        assert!(address.is_multiple_of(8));
        // SAFETY: `at` checks the bounds, and the address is aligned.
        unsafe { self.at(address, 8).cast::<u64>().read_volatile() }
    }

    pub fn set_word(&mut self, address: u64, value: u64) {
        assert!(address.is_multiple_of(8));
        // SAFETY: `at` checks the bounds, and the address is aligned.
        unsafe { self.at(address, 8).cast::<u64>().write_volatile(value) }
    }

    /// The physical address, unless the page is unmapped or is not RAM.
    pub fn translate(&self, registers: &Registers, address: u64) -> Option<u64> {
        let (place, shift) = self.last_entry(registers, address);
        let (entry, offset) = (self.word(place), (1 << shift) - 1);
        let physical = entry & FRAME_BITS & !offset | address & offset;
        Some(physical).filter(|&at| entry & PRESENT != 0 && at < self.size)
    }

    /// Maps the page at `address` to `frame`, with the rights of `neighbour`, whose page table it shares.
    pub fn map_page(&mut self, registers: &Registers, address: u64, frame: u64, neighbour: u64) {
        let [(place, shift), (model, _)] =
            [address, neighbour].map(|page| self.last_entry(registers, page));
        assert!(shift == 12 && self.word(place) & PRESENT == 0, "{address:#x} cannot be mapped");
        self.set_word(place, self.word(model) & !FRAME_BITS | frame);
    }

    /// Where the walk of the page tables ends, and how many bits of `address` it leaves.
    fn last_entry(&self, registers: &Registers, address: u64) -> (u64, u32) {
        let mut table = registers.cr3 & FRAME_BITS;
        let mut shift = if registers.five_level_paging { 48 } else { 39 };
        loop {
            let place = table + 8 * (address >> shift & 511);
            let entry = self.word(place);
            if shift == 12 || entry & PRESENT == 0 || entry & LARGE != 0 {
                return (place, shift);
            }
            (table, shift) = (entry & FRAME_BITS, shift - 9);
        }
    }

    /// Takes the present contents as the baseline.
    pub fn forget(&mut self) {
        self.all_changes();
        self.busy.clear();
    }

    /// The blocks that changed since they were last looked at, anywhere in RAM.
    pub fn all_changes(&mut self) -> Vec<(u64, u128)> {
        self.changes((0..self.size).step_by(PAGE_BYTES))
    }

    /// The same for the pages that have changed before, which is a hundred times quicker.
    pub fn busy_changes(&mut self) -> Vec<(u64, u128)> {
        self.changes(self.busy.clone())
    }

    /// The same for the pages that hold these addresses.
    pub fn changes(&mut self, addresses: impl IntoIterator<Item = u64>) -> Vec<(u64, u128)> {
        let mut changes = Vec::new();
        for page in addresses.into_iter().map(|address| address & !(PAGE - 1)) {
            let live = self.at(page, PAGE_BYTES);
            let shadow = &mut self.shadow[page as usize..][..PAGE_BYTES];
            // SAFETY: both pointers are valid for a page.
            if unsafe { libc::memcmp(live.cast(), shadow.as_ptr().cast(), PAGE_BYTES) } == 0 {
                continue;
            }
            self.busy.insert(page);
            for (index, known) in shadow.as_chunks_mut::<16>().0.iter_mut().enumerate() {
                // SAFETY: the block lies in the page, and so is aligned.
                let content = unsafe { live.cast::<u128>().add(index).read_volatile() };
                if content != u128::from_le_bytes(*known) {
                    *known = content.to_le_bytes();
                    changes.push((page + BLOCK * index as u64, content));
                }
            }
        }
        changes
    }

    /// A block as it was last looked at.
    pub fn known(&self, block: u64) -> u128 {
        u128::from_le_bytes(self.shadow[block as usize..].as_chunks().0[0])
    }

    fn at(&self, address: u64, length: usize) -> *mut u8 {
        assert!(address <= self.size - length as u64, "{address:#x} is outside RAM");
        self.base.wrapping_add(address as usize)
    }
}

impl Drop for Ram {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no pointer into it outlives `self`.
        unsafe { libc::munmap(self.base.cast(), self.size as usize) };
    }
}
