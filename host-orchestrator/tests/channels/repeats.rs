//! What a host can see of ciphertext: which earlier state a block returns to at each store.
//!
//! It comes from the processor and the bytes in memory, and knows nothing of secrets.

use std::collections::{BTreeMap, HashMap};

use iced_x86::{InstructionInfoFactory, OpAccess};

use crate::trace::{instructions, units};
use crate::tracee::Tracee;

const BLOCK_BYTES: u64 = 16;

/// By instruction: each block that it wrote, and the number of the state in which it left it. A block's
/// states are numbered as they first appear.
pub type Patterns = BTreeMap<u64, Vec<(u64, usize)>>;

pub fn record(tracee: &Tracee) -> Patterns {
    let (mut patterns, mut factory) = (Patterns::new(), InstructionInfoFactory::new());
    let mut states = HashMap::<u64, HashMap<Vec<u8>, usize>>::new();
    let mut look_at = |block: u64| {
        let known = states.entry(block).or_default();
        let next = known.len();
        *known.entry(tracee.bytes_at(block, BLOCK_BYTES as usize)).or_insert(next)
    };
    let writes =
        |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
    let (mut writer, mut written) = (0, Vec::new());
    for (instruction, registers) in instructions(tracee) {
        for block in written {
            patterns.entry(writer).or_default().push((block, look_at(block)));
        }
        writer = registers.rip;
        written = units(&instruction, &registers, &mut factory, BLOCK_BYTES, writes);
        written.iter().for_each(|&block| _ = look_at(block));
    }
    patterns
}
