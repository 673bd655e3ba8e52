//! Sums up how secrets steered each instruction.

use alloc::collections::{BTreeMap, BTreeSet};

use cfx_abi::layout::SHADOW;
use cfx_journal::Id;
use cfx_journal::records::{Dependence, Finding, Target};
use cfx_taint::{Access, Sighting};
use hashbrown::HashTable;

use super::contexts::{Context, ROOT};
use super::tallies::Tallies;
use super::{Place, watchlist};
use crate::counts::count;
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
    /// Set from the sighting of a conditional branch until the end of its segment. Compiled code clears it too.
    pub has_seen_branch: bool,
}

/// DynamoRIO's blocks overlap, so several segments can share one.
struct Instruction {
    place: Place,
    address: u64,
    record: &'static Dependence,
    /// The last target of an indirect branch, which is recorded already. For a conditional one, its first.
    target: Option<u64>,
    streak: Streak,
}

/// The latest executions of a branch that went the same way.
#[derive(Default)]
struct Streak {
    is_taken: bool,
    len: u64,
    /// A streak in which no secret had a say, not even in ending it, is not recorded.
    is_secret: bool,
}

impl Sightings {
    pub fn add(&mut self, place: Place, address: u64, context: Context, sighting: Sighting) {
        let is_same = |known: &Instruction| (known.place, known.address) == (place, address);
        let entry = self.instructions.entry(place.hash(ROOT), is_same, |it| it.place.hash(ROOT));
        let instruction = entry.or_insert_with(|| Instruction::new(place, address)).into_mut();
        let record = instruction.record;
        let finding = match sighting {
            Sighting::Branch { is_taken, target, next } => {
                if instruction.target.replace(target).is_none() {
                    [target, next].into_iter().for_each(|way| add_target(record, way));
                    watchlist::add(address);
                }
                if is_taken {
                    count(&record.taken);
                }
                instruction.go(is_taken, true);
                self.has_seen_branch = true;
                Finding::Branch
            }
            Sighting::Jump { target } => {
                if instruction.target.replace(target) != Some(target) {
                    instruction.streak = Streak::default();
                    record.is_indirect.set(1);
                    add_target(record, target);
                }
                count(&record.taken);
                instruction.go(true, true);
                Finding::Branch
            }
            Sighting::UntakenGuard => {
                count(&record.untaken_guards);
                return;
            }
            Sighting::Access(access) => {
                add_access(record, &access);
                Finding::Access
            }
            Sighting::SlowOperands { repetitions } => {
                record.most_repetitions.raise(repetitions);
                Finding::SlowOperands
            }
        };
        count(self.tallies.count(place, context, finding));
    }

    /// At the end of a segment whose branch is on the watchlist.
    pub fn end_branch(&mut self, place: Place, address: u64, is_taken: bool) {
        let is_same = |known: &Instruction| (known.place, known.address) == (place, address);
        if !core::mem::take(&mut self.has_seen_branch)
            && let Some(instruction) = self.instructions.find_mut(place.hash(ROOT), is_same)
        {
            instruction.go(is_taken, false);
        }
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
        Self { place, address, record, target: None, streak: Streak::default() }
    }

    fn go(&mut self, is_taken: bool, is_secret: bool) {
        let longest = |streak: &Streak| &self.record.longest_streaks[usize::from(streak.is_taken)];
        if self.streak.is_taken != is_taken {
            let ended =
                core::mem::replace(&mut self.streak, Streak { is_taken, len: 0, is_secret });
            if is_secret {
                longest(&ended).raise(ended.len);
            }
        }
        self.streak.len += 1;
        self.streak.is_secret |= is_secret;
        if self.streak.is_secret {
            longest(&self.streak).raise(self.streak.len);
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
    record.is_in_shadow.raise((process().is_hardened && SHADOW.contains(&access.least)).into());
    record.element_len.raise(access.element_len.into());
    record.choices.raise(access.choices.into());
    record.reach.raise(access.reach);
}

pub fn after_fork() {
    recover_after_fork(&DEPENDENCES);
    recover_after_fork(&TARGETS);
}
