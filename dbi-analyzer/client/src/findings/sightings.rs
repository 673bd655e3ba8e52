//! Sums up how secrets steered each instruction.

use alloc::collections::{BTreeMap, BTreeSet};

use cfx_journal::Id;
use cfx_journal::records::{Dependence, Finding, Target};
use cfx_taint::{Access, Sighting};
use hashbrown::HashTable;

use super::Place;
use super::contexts::{Context, ROOT};
use super::tallies::Tallies;
use crate::platform::{Mutex, recover_after_fork};
use crate::process::process;

/// By place and address: a file may be mapped twice.
static DEPENDENCES: Mutex<BTreeMap<(Place, u64), &'static Dependence>> =
    Mutex::new(BTreeMap::new());
static TARGETS: Mutex<BTreeSet<(Id, u64)>> = Mutex::new(BTreeSet::new());

/// What one thread has seen.
#[derive(Default)]
pub struct Sightings {
    instructions: HashTable<Instruction>,
    tallies: Tallies,
}

/// DynamoRIO's blocks overlap, so several segments can share one.
struct Instruction {
    place: Place,
    address: u64,
    record: &'static Dependence,
    /// Where the last branches went, and how many in a row. The target is recorded already.
    way: u64,
    streak: u64,
}

impl Sightings {
    pub fn add(&mut self, place: Place, address: u64, context: Context, sighting: Sighting) {
        let is_same = |known: &Instruction| (known.place, known.address) == (place, address);
        let entry = self.instructions.entry(place.hash(ROOT), is_same, |it| it.place.hash(ROOT));
        let instruction = entry.or_insert_with(|| Instruction::new(place, address)).into_mut();
        let record = instruction.record;
        let finding = match sighting {
            Sighting::Branch { is_taken, target, next } => {
                if instruction.streak == 0 {
                    [target, next].into_iter().for_each(|way| add_target(record, way));
                }
                instruction.go(is_taken.into(), is_taken);
                Finding::Branch
            }
            Sighting::Jump { target } => {
                if instruction.streak == 0 || instruction.way != target {
                    record.is_indirect.set(1);
                    add_target(record, target);
                }
                instruction.go(target, true);
                Finding::Branch
            }
            Sighting::UntakenGuard => return drop(record.untaken_guards.add(1)),
            Sighting::Access(access) => {
                add_access(record, &access);
                Finding::Access
            }
            Sighting::SlowOperands { repetitions } => {
                record.most_repetitions.raise(repetitions);
                Finding::SlowOperands
            }
        };
        self.tallies.count(place, context, finding).add(1);
    }
}

impl Instruction {
    #[cold]
    fn new(place: Place, address: u64) -> Self {
        let record = *DEPENDENCES.lock().entry((place, address)).or_insert_with(|| {
            let record = process().append::<Dependence>(&[]).fields;
            record.file.set(place.file);
            record.offset.set(place.offset);
            record.address.set(address);
            record.process.set(process().journal.id_of(process().record));
            record
        });
        Self { place, address, record, way: 0, streak: 0 }
    }

    fn go(&mut self, way: u64, is_taken: bool) {
        self.streak =
            if core::mem::replace(&mut self.way, way) == way { self.streak + 1 } else { 1 };
        self.record.longest_streak.raise(self.streak);
        if is_taken {
            self.record.taken.add(1);
        }
    }
}

fn add_target(record: &Dependence, address: u64) {
    let dependence = process().journal.id_of(record);
    if TARGETS.lock().insert((dependence, address)) {
        let target = process().append::<Target>(&[]);
        target.dependence.set(dependence);
        target.address.set(address);
    }
}

fn add_access(record: &Dependence, access: &Access) {
    let registers = u64::from(access.registers);
    let earlier = record.secret_registers.get();
    if earlier | registers != earlier {
        record.secret_registers.add_bits(registers);
    }
    match access.index {
        Some(index) => record.indices.include(index),
        None => record.has_pointers.raise(1),
    }
    for address in [access.least, access.most] {
        record.addresses.include(address as i64);
        record.stack_distances.include(address.wrapping_sub(access.stack_pointer) as i64);
    }
    record.element_len.raise(access.element_len.into());
    record.choices.raise(access.choices.into());
    record.reach.raise(access.reach);
}

pub fn after_fork() {
    recover_after_fork(&DEPENDENCES);
    recover_after_fork(&TARGETS);
}
