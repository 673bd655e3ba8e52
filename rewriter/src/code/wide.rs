//! Finds the code that may run while the high half of one of `ymm8` to `ymm15` holds a value.
//!
//! No calling convention passes or keeps those halves, so between modules they are dead. Elsewhere a spill
//! can leave them out, which matters: a 256-bit instruction amid SSE code costs hundreds of cycles.

use std::collections::{HashMap, HashSet};

use iced_x86::{Instruction, Register};

use super::discover::Instructions;
use super::effects::{restores_state, saves_state};
use super::flow::Flow;
use super::functions::Functions;

/// By instruction: whether its function names one of those registers, or such a function leads to it.
pub fn is_wide(instructions: &Instructions, flow: &Flow, functions: &Functions) -> Vec<bool> {
    let function_of = |instruction: &Instruction| functions.containing(instruction.ip());
    let functions: Vec<usize> = instructions.all.iter().map(function_of).collect();
    let mut leads_to: HashMap<usize, Vec<usize>> = HashMap::new();
    for (edges, from) in flow.edges.iter().zip(&functions) {
        for to in edges.successors().map(|successor| functions[successor]).filter(|to| to != from) {
            leads_to.entry(*from).or_default().push(to);
        }
    }
    let users = instructions
        .all
        .iter()
        .zip(&functions)
        .filter(|(instruction, _)| uses_high_halves(instruction));
    let mut pending: Vec<usize> = users.map(|(_, function)| *function).collect();
    let mut wide = HashSet::new();
    while let Some(function) = pending.pop() {
        if wide.insert(function) {
            pending.extend(leads_to.remove(&function).unwrap_or_default());
        }
    }
    functions.iter().map(|function| wide.contains(function)).collect()
}

fn uses_high_halves(instruction: &Instruction) -> bool {
    let operands = (0..instruction.op_count()).map(|operand| instruction.op_register(operand));
    operands
        .chain([instruction.memory_index()])
        .any(|register| (Register::YMM8..=Register::YMM15).contains(&register))
        || saves_state(instruction)
        || restores_state(instruction)
}
