//! Sums up what the journal says about secret branches, addresses and latencies, and about call stacks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use cfx_abi::layout::SHADOW_BASE;
use cfx_formats::dependence::{self, Extent, SecretAccess, SecretBranch};
use cfx_formats::exposure::{
    Counts, Exposure, Exposures, Footprint, Frame, LINE_BYTES, PAGE_BYTES, Span, Stack, Targets,
};
use cfx_journal::records::{self, Dependence, Finding, Tally, Target};
use cfx_journal::{Bounds, Entry, Id, Journal};

use crate::modules::{Module, Modules};

/// From the red zone to the frames of callers.
const STACK_DISTANCES: std::ops::RangeInclusive<i64> = -128..=1 << 20;

/// What all processes saw of one instruction.
#[derive(Default)]
struct Instruction<'a> {
    file: Id,
    stacks: BTreeMap<Option<usize>, Counts>,
    records: Vec<Entry<'a, Dependence>>,
}

/// Also fills in the dependences of the modules' profiles.
pub fn sum_up(journal: Journal, modules: &mut Modules) -> Exposures {
    let (frames, positions) = frames(journal, modules);
    let mut instructions = BTreeMap::<(PathBuf, u64), Instruction>::new();
    for tally in journal.entries::<Tally>() {
        let place = modules.locate(tally.file.get(), tally.offset.get());
        let stacks = &mut instructions.entry(place).or_default().stacks;
        let sum = stacks.entry(positions.get(&tally.frame.get()).copied()).or_default();
        *sum = sum.plus(counts(&tally));
    }
    for record in journal.entries::<Dependence>() {
        let place = modules.locate(record.file.get(), record.offset.get());
        let instruction = instructions.entry(place).or_default();
        instruction.file = record.file.get();
        instruction.records.push(record);
    }
    let mut targets = BTreeMap::<Id, BTreeSet<u64>>::new();
    for target in journal.entries::<Target>() {
        targets.entry(target.dependence.get()).or_default().insert(target.address.get());
    }
    let mut sites = Vec::new();
    for ((path, address), instruction) in instructions {
        let exposure = instruction.exposure(path, address, &targets);
        if let Some(module) = modules.of_file(instruction.file)
            && module.profile.path == exposure.module
            && let Some(dependence) = instruction.dependence(exposure.counts(), address, module)
        {
            module.profile.dependences.insert(address, dependence);
        }
        sites.push(exposure);
    }
    Exposures { sites, frames, secret_bytes: journal.header.secret_bytes.get() }
}

/// The distinct frames, and the position among them of each entry.
fn frames(journal: Journal, modules: &mut Modules) -> (Vec<Frame>, BTreeMap<Id, usize>) {
    let (mut frames, mut positions, mut known) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
    for frame in journal.entries::<records::Frame>() {
        // A call that never returns may be the last of the file's code.
        let (module, call) = modules.locate(frame.file.get(), frame.offset.get().wrapping_sub(1));
        let (return_address, caller) =
            (call.wrapping_add(1), positions.get(&frame.caller.get()).copied());
        let position = known.entry((caller, return_address, module.clone())).or_insert_with(|| {
            frames.push(Frame { module, return_address, caller });
            frames.len() - 1
        });
        positions.insert(frame.id, *position);
    }
    (frames, positions)
}

fn counts(tally: &Tally) -> Counts {
    let count = |finding: Finding| tally.counts[finding as usize].get();
    Counts {
        branches: count(Finding::Branch),
        accesses: count(Finding::Access),
        slow_operands: count(Finding::SlowOperands),
        repeating_stores: count(Finding::RepeatingStore),
    }
}

/// Moves bounds from the shadow of a hardened program to its data.
fn of_data(record: &Dependence, bounds: &Bounds) -> Option<(i64, i64)> {
    let (least, most) = bounds.get()?;
    let distance = if record.is_in_shadow.is_set() { SHADOW_BASE as i64 } else { 0 };
    Some((least.wrapping_sub(distance), most.wrapping_sub(distance)))
}

impl Instruction<'_> {
    fn exposure(
        &self,
        module: PathBuf,
        address: u64,
        targets: &BTreeMap<Id, BTreeSet<u64>>,
    ) -> Exposure {
        let stacks = self.stacks.iter().map(|(&innermost, &counts)| Stack { innermost, counts });
        let mut stacks: Vec<_> = stacks.filter(|stack| stack.counts.total() > 0).collect();
        stacks.sort_by_key(|stack| Reverse(stack.counts.total()));
        Exposure {
            module,
            address,
            stacks,
            targets: self.targets(targets),
            footprint: self.footprint(),
            most_repetitions: self.most(|record| record.most_repetitions.get()),
            untaken_guards: self.sum(|record| record.untaken_guards.get()),
        }
    }

    fn most(&self, figure: fn(&Dependence) -> u64) -> u64 {
        self.records.iter().map(|record| figure(record)).max().unwrap_or(0)
    }

    fn sum(&self, figure: fn(&Dependence) -> u64) -> u64 {
        self.records.iter().map(|record| figure(record)).fold(0, u64::saturating_add)
    }

    /// Processes have their files at different pages, so targets are compared by their distances from
    /// the branch's page.
    fn targets(&self, all: &BTreeMap<Id, BTreeSet<u64>>) -> Option<Targets> {
        let mut distances = BTreeSet::new();
        for record in &self.records {
            let page = record.address.get() & !(PAGE_BYTES - 1);
            distances
                .extend(all.get(&record.id).into_iter().flatten().map(|it| it.wrapping_sub(page)));
        }
        let distinct =
            |size: u64| distances.iter().map(|it| it / size).collect::<BTreeSet<_>>().len() as u64;
        (!distances.is_empty()).then(|| Targets {
            is_indirect: self.most(|record| record.is_indirect.get()) != 0,
            addresses: distinct(1),
            lines: distinct(LINE_BYTES),
            pages: distinct(PAGE_BYTES),
        })
    }

    fn footprint(&self) -> Option<Footprint> {
        let spans = self.records.iter().filter_map(|record| {
            let (least, most) = record.addresses.get()?;
            let last = (most as u64).saturating_add(record.element_len.get().saturating_sub(1));
            Some(Span { process: record.process.get(), first: least as u64, last })
        });
        Some(Footprint {
            span: spans.max_by_key(|span| span.lines())?,
            reach: self.most(|record| record.reach.get()),
            choices: self.most(|record| record.choices.get()),
        })
    }

    fn dependence(
        &self,
        counts: Counts,
        address: u64,
        module: &Module,
    ) -> Option<dependence::Dependence> {
        let branch = (counts.branches > 0).then(|| SecretBranch {
            executions: counts.branches,
            taken: self.sum(|record| record.taken.get()),
            longest_taken: self.most(|record| record.longest_streaks[1].get()),
            longest_not_taken: self.most(|record| record.longest_streaks[0].get()),
        });
        let registers = self.records.iter().fold(0, |set, it| set | it.secret_registers.get());
        let access = (counts.accesses > 0).then(|| SecretAccess {
            executions: counts.accesses,
            secret_registers: registers as u16,
            extent: self.extent(registers, address, module),
        });
        let dependence =
            dependence::Dependence { branch, access, slow_operands: counts.slow_operands };
        (dependence != dependence::Dependence::default()).then_some(dependence)
    }

    fn extent(&self, registers: u64, address: u64, module: &Module) -> Extent {
        let hull = |bounds: &dyn Fn(&Dependence) -> Option<(i64, i64)>| {
            let each = self.records.iter().filter_map(|record| bounds(record));
            each.reduce(|(least, most), (low, high)| (least.min(low), most.max(high)))
        };
        let in_file = |record: &Dependence| {
            let bias = record.address.get().wrapping_sub(address) as i64;
            let (least, most) = of_data(record, &record.addresses)?;
            Some((least.wrapping_sub(bias), most.wrapping_sub(bias)))
        };
        if registers.is_power_of_two()
            && self.most(|record| record.has_pointers.get()) == 0
            && let Some((least, most)) = hull(&|record| record.indices.get())
        {
            Extent::Index { least, most }
        } else if let Some((least, most)) = hull(&in_file)
            && [least, most].into_iter().all(|it| module.contains(it as u64))
        {
            Extent::Module { least, most }
        } else if let Some((least, most)) = hull(&|record| of_data(record, &record.stack_distances))
            && [least, most].iter().all(|it| STACK_DISTANCES.contains(it))
        {
            Extent::Stack { least, most }
        } else {
            Extent::Unknown
        }
    }
}
