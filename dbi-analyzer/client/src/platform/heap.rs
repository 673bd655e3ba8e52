//! Rust's heap, on top of DynamoRIO's.

use core::alloc::{GlobalAlloc, Layout};
use core::ffi::c_void;

use dynamorio_sys as dr;

/// What `dr_global_alloc` guarantees.
const ALIGNMENT: usize = 8;

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: DynamoRIO returns a block of the size asked for or ends the process. A block that needs more
// alignment gets `align` spare bytes, and keeps DynamoRIO's pointer in the word before it.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the block moves up by 8 to `align` bytes, which leaves room for the word and the data.
        unsafe {
            if layout.align() <= ALIGNMENT {
                return dr::dr_global_alloc(layout.size()).cast();
            }
            let whole = dr::dr_global_alloc(layout.size() + layout.align());
            let block = whole.byte_add(layout.align() - whole.addr() % layout.align());
            block.cast::<*mut c_void>().sub(1).write(whole);
            block.cast()
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `block` came from `alloc` with this layout.
        unsafe {
            if layout.align() <= ALIGNMENT {
                return dr::dr_global_free(block.cast(), layout.size());
            }
            let whole = block.cast::<*mut c_void>().sub(1).read();
            dr::dr_global_free(whole, layout.size() + layout.align());
        }
    }
}
