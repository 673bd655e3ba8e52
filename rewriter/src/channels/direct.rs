//! The access that channels fall back on where they do not scan.

use cfx_emit::instructions::general::{Access, Direct};
use cfx_emit::tags::Tag;
use cfx_emit::{Address, Emitter, Site};

/// Runs the instruction on its operand at `address`, and takes what it stores for secret.
pub fn access_as_secret(e: &mut Emitter, site: &Site<'_>, address: Address) {
    let size = site.instruction.memory_size().size();
    Access { site, address, size, memory: &Direct::of(site, address, size, Tag::Secret) }.emit(e);
}
