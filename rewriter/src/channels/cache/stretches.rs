//! Finds the stretches of a function through which a table that had no masks still has none.
//!
//! Only a store can give it some. A scan remembers a table only if stores near RSP miss it and no other
//! thread can reach it, so a stretch goes through branches and loops, and ends at any other store, at a
//! change of RSP, and wherever other code runs. The thread forgets its tables on every way into one.

use super::emit::TableSlot;
use super::plan::Scans;
use super::shape::Scan;
use cfx_x86::classes::Class;
use std::collections::{BTreeMap, HashMap, HashSet};

use cfx_abi::thread::TABLE_SLOTS;
use cranelift_entity::SecondaryMap;
use iced_x86::{Mnemonic, Register};

use crate::facts::dataflow::solve;
use crate::program::{FunctionId, Index, Program};
use cfx_x86::registers::{Gpr, RegisterSet};

/// Reading the masks of a smaller table costs no more than remembering it.
const SMALLEST_TABLE: u32 = 256;

/// A larger one has elements far apart, and most of its masks would be read for nothing.
const LARGEST_TABLE: u32 = 16 << 10;

#[derive(Default)]
pub struct Stretches {
    slots: HashMap<Index, TableSlot>,
    /// How many slots the function uses, for each instruction from which a stretch leads to a scan.
    within: SecondaryMap<Index, Option<usize>>,
    /// Those of them at which one starts.
    starts: HashSet<Index>,
    /// The same count by function.
    used: HashMap<FunctionId, usize>,
}

impl Stretches {
    pub fn of(program: &Program<'_>, scans: &Scans) -> Self {
        let mut by_function: BTreeMap<FunctionId, Vec<(Index, Scan)>> = BTreeMap::new();
        for (address, scan) in scans.all() {
            let scans = by_function.entry(program.functions.containing(address)).or_default();
            scans.extend(program.instructions.at(address).map(|index| (index, scan)));
        }
        let mut stretches = Self::default();
        for (function, scans) in by_function {
            let count = stretches.add_function(program, scans);
            stretches.used.insert(function, count);
        }
        stretches.spread(program);
        stretches
    }

    /// Returns how many slots it uses.
    fn add_function(&mut self, program: &Program<'_>, scans: Vec<(Index, Scan)>) -> usize {
        let constants = program.module.constants();
        let constants = (constants.start as u32, (constants.end - constants.start) as u32);
        let mut tables = Vec::new();
        for (index, scan) in scans {
            let is_worth_it = scan.loaded() >= SMALLEST_TABLE && scan.length() <= LARGEST_TABLE;
            let number = tables.iter().position(|it| *it == scan).unwrap_or(tables.len());
            if is_worth_it && number < TABLE_SLOTS && !may_mask(program, index) {
                tables.extend((number == tables.len()).then_some(scan));
                let may_call = program.unwind.covers(program.address(index));
                self.slots.insert(index, TableSlot { number, constants, may_call });
            }
        }
        tables.len()
    }

    /// Goes back from the scans that have slots. No stretch leaves its function, so counts that meet are equal.
    fn spread(&mut self, program: &Program<'_>) {
        let scans =
            self.slots.keys().map(|index| (*index, self.used[&program.function_of(*index)]));
        let transfer = |index: Index, count: usize, send: &mut dyn FnMut(Index, usize)| {
            // A callee has slots of its own.
            let is_foreign = |source: Index| {
                program.function_of(source) != program.function_of(index)
                    || program.flow.edges[source].return_site.is_some()
            };
            if program.is_entered_indirectly(index)
                || program.flow.sources(index).any(is_foreign)
                || may_mask(program, index)
            {
                self.starts.insert(index);
            } else {
                program.flow.sources(index).for_each(|source| send(source, count));
            }
        };
        self.within = solve(scans, transfer, |_, count, _| count);
    }

    /// How many slots to forget before code that stands for several instructions of this one's function.
    pub fn slots_used(&self, program: &Program<'_>, index: Index) -> usize {
        let function = program.function_of(index);
        self.used.get(&function).copied().unwrap_or(0)
    }

    pub fn slot(&self, index: Index) -> Option<TableSlot> {
        self.slots.get(&index).copied()
    }

    /// How many slots to forget before the instruction.
    pub fn forgotten_before(&self, index: Index) -> usize {
        self.within[index].filter(|_| self.starts.contains(&index)).unwrap_or(0)
    }

    /// How many more to forget where control comes to it from code that is not optimized.
    pub fn forgotten_on_entry(&self, index: Index) -> usize {
        self.within[index].map_or(0, |count| count - self.forgotten_before(index))
    }
}

/// Whether a table that is remembered before the instruction may have masks after it.
fn may_mask(program: &Program<'_>, index: Index) -> bool {
    let instruction = program.instruction(index);
    let effects = program.effects[index];
    let distance = (instruction.memory_displacement64() as i64).unsigned_abs();
    let is_in_frame = instruction.memory_base() == Register::RSP
        && instruction.memory_index() == Register::None
        && instruction.segment_prefix() != Register::FS
        && distance < TableSlot::FRAME_REACH as u64
        && !matches!(instruction.mnemonic(), Mnemonic::Btc | Mnemonic::Btr | Mnemonic::Bts);
    let is_harmless = match Class::of(instruction, &effects) {
        Class::MemoryOperand => !effects.stores || is_in_frame,
        // A marker has the runtime mask what its registers name.
        Class::Inert => program.bytes_of(instruction) != cfx_abi::marker::CLASSIFY,
        Class::Unchanged | Class::Branch => !effects.stores,
        _ => false,
    };
    !is_harmless || effects.changes.overlaps(RegisterSet::gpr(Gpr::RSP))
}
