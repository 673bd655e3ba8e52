//! Numbers each chain of calls that the process has been in, so that one word stands for a call stack.

use alloc::vec::Vec;

use cfx_journal::records::Frame;
use cfx_journal::{Id, Word};
use hashbrown::HashTable;
use spin::Once;

use super::Place;
use crate::platform::{self, Mutex, recover_after_fork};
use crate::process::process;

pub type Context = u32;

/// No call is known.
pub const ROOT: Context = 0;

/// Beyond this many pairs of a context and a call, a new one leads to [`ROOT`].
const MOST_CALLS: usize = 1 << 20;

/// By context. The root's is unused.
static NODES: Once<&[Node]> = Once::new();
static NODE_COUNT: Word = Word::new(0);
static CALLS: Mutex<HashTable<Call>> = Mutex::new(HashTable::new());

struct Node {
    caller: Word,
    file: Word,
    offset: Word,
    /// Its [`Frame`], once a finding has needed one.
    frame: Word,
}

struct Call {
    return_address: Place,
    caller: Context,
    callee: Context,
}

pub fn start() {
    // SAFETY: a node is plain integers.
    NODES.call_once(|| unsafe { platform::map_zeros(MOST_CALLS + 1) });
}

pub fn after_fork() {
    recover_after_fork(&CALLS);
}

/// Innermost first, without the root.
fn chain(mut context: Context) -> impl Iterator<Item = (Context, &'static Node)> {
    core::iter::from_fn(move || {
        let node = NODES.get()?.get(context as usize).filter(|_| context != ROOT)?;
        Some((core::mem::replace(&mut context, node.caller.get() as Context), node))
    })
}

/// The context after a call.
pub fn enter(caller: Context, return_address: Place) -> Context {
    let (mut calls, hash) = (CALLS.lock(), return_address.hash(caller));
    let is_same = |call: &Call| (call.caller, call.return_address) == (caller, return_address);
    if let Some(call) = calls.find(hash, is_same) {
        return call.callee;
    }
    if calls.len() >= MOST_CALLS {
        return ROOT;
    }
    // Recursion leads back to the outer call, so it makes no new contexts.
    let outer = chain(caller).find(|(_, node)| {
        Place { file: node.file.get(), offset: node.offset.get() } == return_address
    });
    let callee = outer.map_or_else(|| add(caller, return_address), |(context, _)| context);
    let rehash = |call: &Call| call.return_address.hash(call.caller);
    calls.insert_unique(hash, Call { return_address, caller, callee }, rehash);
    callee
}

fn add(caller: Context, return_address: Place) -> Context {
    let context = NODE_COUNT.add(1) + 1;
    let Some(node) = NODES.get().and_then(|nodes| nodes.get(context as usize)) else { return ROOT };
    node.caller.set(caller.into());
    node.file.set(return_address.file);
    node.offset.set(return_address.offset);
    context as Context
}

/// The [`Frame`] of the innermost call, or 0. Callers come first in the journal.
pub fn frame(context: Context) -> Id {
    let nodes = chain(context).map(|(_, node)| node);
    let missing: Vec<_> = nodes.take_while(|node| !node.frame.is_set()).collect();
    let known = chain(context).nth(missing.len()).map_or(0, |(_, node)| node.frame.get());
    missing.into_iter().rfold(known, |caller, node| {
        let frame = process().append::<Frame>(&[]);
        frame.caller.set(caller);
        frame.file.set(node.file.get());
        frame.offset.set(node.offset.get());
        node.frame.set(frame.id);
        frame.id
    })
}
