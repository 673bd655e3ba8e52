//! Machine code that stands in for the interpreter on segments that run often.
//!
//! It reads the program's memory and changes taint without any guard, so it works only for a thread that
//! is alone in its process, and only on the pages in its [`cache::PageCache`]. Whatever it cannot do it
//! hands over to the interpreter, which also fills that cache.

mod arena;
pub mod cache;
mod callout;
mod frame;
pub mod handover;
mod host;
mod loads;
mod stores;
mod transfers;

use alloc::vec::Vec;

use cfx_taint::compile::{self, ACCESS_LENS, Assembler};
use spin::Once;

pub use self::arena::{after_fork, new_entry};
use self::host::SegmentHost;
use crate::code::segment::{Ending, Segment};

/// The code that all segments share. The arrays go by [`ACCESS_LENS`].
struct Routines {
    refuse: u64,
    give_up: u64,
    conclude: u64,
    is_writable: u64,
    look_up: [u64; ACCESS_LENS.len()],
    store: [u64; ACCESS_LENS.len()],
}

static ROUTINES: Once<Option<Routines>> = Once::new();

impl Routines {
    fn new() -> Option<Self> {
        let is_writable = routine(loads::is_writable)?;
        let (mut look_up, mut store) = ([0; _], [0; _]);
        for (index, len) in ACCESS_LENS.into_iter().enumerate() {
            look_up[index] = routine(|code| loads::look_up(code, len, is_writable))?;
            store[index] = routine(|code| stores::store(code, len))?;
        }
        let [refuse, give_up, conclude] = [frame::refuse, frame::give_up, stores::conclude];
        let (refuse, give_up, conclude) = (routine(refuse)?, routine(give_up)?, routine(conclude)?);
        Some(Self { refuse, give_up, conclude, is_writable, look_up, store })
    }
}

fn routine(emit: impl FnOnce(&mut Assembler)) -> Option<u64> {
    let mut code = Assembler::default();
    emit(&mut code);
    arena::place(code)
}

/// The address of code that can be called in place of the trampoline. Only for the thread whose turn it is.
#[cold]
pub fn compile(segment: &'static Segment) -> Option<u64> {
    let rules: Vec<_> = segment.operations.iter().map(|operation| operation.rule).collect();
    if segment.ending == Ending::Cpuid || !rules.first()?.can_be_compiled() {
        return None;
    }
    let routines = ROUTINES.call_once(Routines::new).as_ref()?;
    routine(|code| {
        frame::around(code, segment, routines, |code| {
            compile::compile(&rules, &SegmentHost { segment, routines }, code);
        });
    })
}
