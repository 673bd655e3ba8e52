//! Finds the instructions to which the rules in `cfx_emit::tags::rules` apply that need their context.

use std::collections::HashMap;

use cfx_emit::tags::Flow;
use cfx_emit::tags::rules::{
    self, LARGEST_TINY_CHUNK, ScannedLanes, SizeRequest, is_size_limit, scanned_lanes, size_request,
};
use cfx_x86::classes::Class;
use cfx_x86::registers::{Gpr, RegisterSet};
use iced_x86::Mnemonic;

use super::Facts;
use super::definitions::{Location, Search};
use crate::program::{Index, Program};

/// How soon after a request is padded it is compared.
const NEARBY: usize = 8;

pub fn apply(facts: &Facts<'_, '_>, index: Index, flow: &mut Flow) {
    let (program, instruction) = (facts.program, facts.program.instruction(index));
    let destination = Gpr::containing(instruction.op0_register());
    match (scanned_lanes(instruction), destination) {
        (Some(ScannedLanes::Searches), _) => flow.publish_result(Gpr::RCX),
        (Some(ScannedLanes::Finds), Some(position))
            if reads_lanes(&mut Search::new(facts), index) =>
        {
            if let Some(needles) = program.needles(index) {
                flow.publish_result_unless(position, needles);
            }
        }
        _ => {}
    }
    let size = match size_request(instruction) {
        Some(SizeRequest::Padded(size)) => is_rounded_up(program, index).then_some(size),
        Some(SizeRequest::Compared([left, right])) => {
            let is_limit = |register: Gpr| {
                let setter = program.flow.leading_to(index).map(|at| program.instruction(at));
                let mut setter =
                    setter.filter(|it| Gpr::containing(it.op0_register()) == Some(register));
                setter.next().is_some_and(|it| {
                    it.mnemonic() == Mnemonic::Mov && it.try_immediate(1).is_ok_and(is_size_limit)
                })
            };
            [(left, right), (right, left)]
                .into_iter()
                .find(|(_, limit)| is_limit(*limit))
                .map(|(size, _)| size)
        }
        None => None,
    };
    size.inspect(|size| flow.publish_input(*size));
    for size in facts.size_arguments.get(&index).copied().unwrap_or_default() {
        flow.publish_input(*size);
        flow.announced_before |= RegisterSet::gpr(*size);
    }
}

/// For each allocator that the module names, its first instruction that does anything, and the sizes there.
pub fn size_arguments(program: &Program<'_>) -> HashMap<Index, &'static [Gpr]> {
    let class = |index: Index| Class::of(program.instruction(index), &program.effects[index]);
    let allocators = program.module.symbols().filter(|(symbol, _)| symbol.is_function());
    let entries = allocators.filter_map(|(symbol, name)| {
        let sizes = Some(rules::size_arguments(name)).filter(|it| !it.is_empty())?;
        let start = program.instructions.at(symbol.st_value)?;
        let first = program.rest_of_function(start).find(|it| class(*it) != Class::Inert)?;
        // A loop would come back with other values.
        let comes_back = |index: Index| {
            program.flow.sources(index).any(|source| {
                source >= index && program.function_of(source) == program.function_of(start)
            })
        };
        let is_plain =
            matches!(class(first), Class::Unchanged | Class::MemoryOperand | Class::Stack);
        (is_plain && !start.until(first.next()).iter().any(comes_back)).then_some((first, sizes))
    });
    entries.collect()
}

fn is_rounded_up(program: &Program<'_>, index: Index) -> bool {
    let sum = program.instruction(index).op0_register();
    let nearby = index.until(index.plus(NEARBY)).iter();
    nearby.map_while(|it| program.instructions.all.get(it)).any(|it| {
        (it.mnemonic(), it.op0_register()) == (Mnemonic::Cmp, sum)
            && it.try_immediate(1).is_ok_and(|limit| limit == LARGEST_TINY_CHUNK)
    })
}

/// Whether, on every way here, an operand holds a bit for each byte of a vector.
fn reads_lanes(search: &mut Search<'_, '_>, index: Index) -> bool {
    let read = search.effects(index).reads;
    let instruction = search.instruction(index);
    let last_first = (0..instruction.op_count())
        .rev()
        .filter_map(|at| Gpr::containing(instruction.op_register(at)));
    let mut operands = last_first.filter(|it| read.gprs().any(|register| register == *it));
    operands.any(|register| {
        let holds_lanes = search.deeper(|search| {
            let writers = search.definitions(index, Location::Register(register))?.writers;
            let gives_lanes = |writer: Index| match scanned_lanes(search.instruction(writer)) {
                Some(ScannedLanes::Gathers) => true,
                Some(ScannedLanes::Passes) => reads_lanes(search, writer),
                _ => false,
            };
            writers.into_iter().all(gives_lanes).then_some(())
        });
        holds_lanes.is_some()
    })
}
