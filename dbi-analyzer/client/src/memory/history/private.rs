//! The histories of this process's own blocks, in tables that grow with them.

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::{Block, SHARD_COUNT, Shard};
use crate::platform::{Mutex, recover_after_fork};

const STATES_PER_SHARD: usize = 220_000;

pub(super) static SHARDS: [Mutex<Tables>; SHARD_COUNT] =
    [const { Mutex::new(Tables { blocks: HashTable::new(), states: HashTable::new() }) };
        SHARD_COUNT];

#[derive(Default)]
pub(super) struct Tables {
    blocks: HashTable<Block>,
    states: HashTable<u64>,
}

impl Shard for Tables {
    fn clear_if_full(&mut self) {
        if self.states.len() >= STATES_PER_SHARD {
            self.blocks.clear();
            self.states.clear();
        }
    }

    fn block(&mut self, key: u64) -> &mut Block {
        let entry = self.blocks.entry(key, |block| block.key == key, |block| block.key);
        entry.or_insert_with(|| Block { key, ..Block::default() }).into_mut()
    }

    fn add_state(&mut self, state: u64) -> bool {
        let entry = self.states.entry(state, |&known| known == state, |&known| known);
        let is_known = matches!(entry, Entry::Occupied(_));
        entry.or_insert(state);
        is_known
    }
}

/// The child's private pages are copies, with ciphertexts of their own.
pub fn after_fork() {
    for shard in &SHARDS {
        recover_after_fork(shard);
        *shard.lock() = Tables::default();
    }
}
