//! Memory within reach of the code cache and of the client. None of it is ever freed.

use core::ops::Range;
use core::sync::atomic::AtomicU64;

use cfx_taint::compile::Assembler;
use dynamorio_sys as dr;

use crate::platform::{Mutex, recover_after_fork};

const CHUNK: usize = 256 << 10;

/// DynamoRIO's code cache shares the room. Beyond this, segments stay interpreted.
const MOST_CHUNKS: usize = 512;

const DATA: u32 = dr::DR_MEMPROT_READ | dr::DR_MEMPROT_WRITE;

/// Usual and rare paths lie apart, so that the usual ones fill the processor's caches.
static CODE: Mutex<[Arena; 2]> = Mutex::new([Arena::EMPTY; 2]);
static ENTRIES: Mutex<Arena> = Mutex::new(Arena::EMPTY);

#[derive(Default)]
struct Arena {
    free: Range<u64>,
    chunks: usize,
}

impl Arena {
    const EMPTY: Self = Self { free: 0..0, chunks: 0 };

    fn take(&mut self, len: usize, access: u32) -> Option<u64> {
        if len as u64 > self.free.end - self.free.start {
            if len > CHUNK || self.chunks == MOST_CHUNKS {
                return None;
            }
            // SAFETY: DynamoRIO returns new memory or ends the process.
            let start = unsafe { dr::dr_nonheap_alloc(CHUNK, access) } as u64;
            (self.free, self.chunks) = (start..start + CHUNK as u64, self.chunks + 1);
        }
        self.free.start += len as u64;
        Some(self.free.start - len as u64)
    }
}

/// Returns where the code starts.
pub fn place(code: Assembler) -> Option<u64> {
    let [usual, rare] = &mut *CODE.lock();
    let ([usual_len, rare_len], access) = (code.section_lens(), DATA | dr::DR_MEMPROT_EXEC);
    let starts =
        [usual.take(usual_len.next_multiple_of(16), access)?, rare.take(rare_len, access)?];
    for (start, bytes) in starts.into_iter().zip(code.finish(starts)?) {
        if !bytes.is_empty() {
            // SAFETY: this much was taken for the section, and nothing runs there yet.
            unsafe { (start as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
    }
    Some(starts[0])
}

/// A word through which the code cache can call `target`.
pub fn new_entry(target: u64) -> Option<&'static AtomicU64> {
    let entry = ENTRIES.lock().take(size_of::<AtomicU64>(), DATA)? as *mut AtomicU64;
    // SAFETY: the word is new, aligned, and never freed.
    unsafe {
        entry.write(AtomicU64::new(target));
        Some(&*entry)
    }
}

/// No thread compiles while another can fork.
pub fn after_fork() {
    recover_after_fork(&ENTRIES);
}
