//! The taint of shared mappings, which belongs to what is mapped and not to an address.

use cfx_abi::layout::PAGE;

use super::key_set::KeySet;
use super::mix;
use crate::memory::pages::Page;

const PAGES_PER_CHUNK: usize = 128;
const CHUNKS: usize = 1 << 15;

#[repr(C)]
pub struct SharedMemory {
    chunks: [[Page; PAGES_PER_CHUNK]; CHUNKS],
    /// Which part of which object each chunk stands for.
    owners: KeySet<CHUNKS>,
}

impl SharedMemory {
    /// The taint of the page at `offset` of the object with this key. `None` if there is no room.
    pub fn page(&self, object: u64, offset: u64) -> Option<&Page> {
        let number = (offset / PAGE) as usize;
        let chunk =
            self.owners.insert(mix(object.wrapping_add((number / PAGES_PER_CHUNK) as u64)))?;
        Some(&self.chunks[chunk][number % PAGES_PER_CHUNK])
    }

    /// For one of these pages, a number that is the same in every process.
    #[inline]
    pub fn number_of(&self, page: &Page) -> Option<u64> {
        let offset = core::ptr::from_ref(page).addr().wrapping_sub(self.chunks.as_ptr().addr());
        (offset < size_of_val(&self.chunks)).then_some((offset / size_of::<Page>()) as u64)
    }
}
