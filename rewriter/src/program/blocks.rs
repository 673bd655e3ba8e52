//! Basic blocks.

use std::ops::{Deref, Range};

use cranelift_entity::{PrimaryMap, entity_impl};
use iced_x86::FlowControl;

use super::flow::Flow;
use super::functions::Functions;
use crate::read::discover::Instructions;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block(u32);
entity_impl!(Block, "block");

/// The instructions of each, which are consecutive. Known branches and pointers lead only to the first, and
/// only the last branches or calls. A stream that overlaps the sweep may run into the middle of one.
pub struct Blocks(PrimaryMap<Block, Range<usize>>);

impl Blocks {
    pub fn of(instructions: &Instructions, flow: &Flow, functions: &Functions) -> Self {
        let (all, mut start, mut blocks) = (&instructions.all, 0, PrimaryMap::new());
        for (index, instruction) in all.iter().enumerate() {
            let next = index + 1;
            let is_last = instruction.flow_control() != FlowControl::Next
                || flow.edges[index].next != Some(next as u32)
                || next == instructions.swept
                || flow.is_branched_to(next)
                || instructions.is_pointed_to(next)
                || functions.starts_at(all[next].ip());
            if is_last {
                blocks.push(std::mem::replace(&mut start, next)..next);
            }
        }
        debug_assert_eq!(start, all.len(), "every instruction is in a block");
        Self(blocks)
    }
}

impl Deref for Blocks {
    type Target = PrimaryMap<Block, Range<usize>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
