//! Basic blocks.

use std::ops::Deref;

use cranelift_entity::{PrimaryMap, entity_impl};
use iced_x86::FlowControl;

use super::flow::Flow;
use super::functions::Functions;
use crate::read::discover::Instructions;
use crate::read::index::{Index, Indices};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block(u32);
entity_impl!(Block, "block");

/// The instructions of each, which are consecutive. Known branches and pointers lead only to the first, and
/// only the last branches or calls. A stream that overlaps the sweep may run into the middle of one.
pub struct Blocks(PrimaryMap<Block, Indices>);

impl Blocks {
    pub fn of(instructions: &Instructions, flow: &Flow, functions: &Functions) -> Self {
        let (all, mut start, mut blocks) = (&instructions.all, Index::FIRST, PrimaryMap::new());
        for (index, instruction) in all {
            let next = index.next();
            let is_last = instruction.flow_control() != FlowControl::Next
                || flow.edges[index].next != Some(next)
                || next == instructions.swept.end
                || flow.is_branched_to(next)
                || instructions.is_pointed_to(next)
                || functions.starts_at(all[next].ip());
            if is_last {
                blocks.push(std::mem::replace(&mut start, next).until(next));
            }
        }
        debug_assert_eq!(start, all.next_key(), "every instruction is in a block");
        Self(blocks)
    }
}

impl Deref for Blocks {
    type Target = PrimaryMap<Block, Indices>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
