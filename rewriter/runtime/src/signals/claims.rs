//! Faults by which a thread finds that it has no right to a page's masks.

use cfx_abi::layout::{PAGE, SHADOW, SHADOW_BASE};
use linux_raw_sys::general::{SEGV_PKUERR, SIGSEGV};

use super::context::{Context, Info};
use crate::memory::owners::Need;

/// The page of the program's that such a fault is about, and what is needed of it.
pub fn of_fault(info: &Info, context: &Context) -> Option<(u64, Need)> {
    let is_denied = (info.signal, info.code) == (SIGSEGV, SEGV_PKUERR as i32);
    let need = if context.was_writing() { Need::Write } else { Need::Read };
    (is_denied && SHADOW.contains(&info.address))
        .then(|| ((info.address - SHADOW_BASE) / PAGE * PAGE, need))
}
