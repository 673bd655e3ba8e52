//! Secrets in the environment, and whether the program reads them.
//!
//! A value counts as read when a load starts within it. Scans of the strings around it start elsewhere.

use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cfx_abi::layout::PAGE;
use cfx_journal::records::{Source, SourceKind};
use spin::Once;

use super::{exec, sources};
use crate::memory::shadow;
use crate::process::process;

static VALUES: Once<Vec<(Range<u64>, &'static Source)>> = Once::new();
static HAS_UNREAD: AtomicBool = AtomicBool::new(false);

/// A variable is known by its name in every process, wherever its value came from.
pub fn start() {
    let is_variable = |it: &Source| it.is(SourceKind::Variable) || it.is(SourceKind::Suspect);
    let mut values = Vec::new();
    for (source, name) in sources::all().filter(|(source, _)| is_variable(source)) {
        for address in exec::first_environment() {
            let assignment = exec::string_at(address);
            let value =
                assignment.strip_prefix(name.to_bytes()).and_then(|it| it.strip_prefix(b"="));
            let Some(len) = value.map(|value| value.len() as u64) else { continue };
            let end = address + assignment.len() as u64;
            if source.is(SourceKind::Variable) {
                shadow::fill(end - len, len, true);
                process().count_entered(len);
            }
            // Loads are looked at only in a process that may hold secrets.
            process().expect_secrets();
            values.push((end - len..end, source));
        }
    }
    VALUES.call_once(|| values);
    HAS_UNREAD.store(unread().next().is_some(), Relaxed);
}

fn unread() -> impl Iterator<Item = &'static (Range<u64>, &'static Source)> {
    VALUES.get().into_iter().flatten().filter(|(_, source)| !source.bytes_read.is_set())
}

/// Whether the interpreter has to see the loads from the page that starts here.
pub fn awaits_load(page: u64) -> bool {
    HAS_UNREAD.load(Relaxed) && unread().any(|(it, _)| it.start < page + PAGE && page < it.end)
}

#[inline]
pub fn notice_load(address: u64) {
    if HAS_UNREAD.load(Relaxed)
        && let Some((value, source)) = unread().find(|(value, _)| value.contains(&address))
    {
        source.bytes_read.add(value.end - value.start);
        HAS_UNREAD.store(unread().next().is_some(), Relaxed);
    }
}
