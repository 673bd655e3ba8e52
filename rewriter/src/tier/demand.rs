//! Finds, backward, the registers that are worth a guard where a trace is entered, and the loads whose tags
//! are worth keeping exactly. These are guesses from the profile: a wrong one costs only time.

use cfx_emit::Expect;
use cfx_emit::tags::rules::Kind;
use cfx_emit::tags::{Lanes, Slot, Slots};
use cfx_x86::effects::is_wide;
use cfx_x86::registers::RegisterSet;
use cranelift_entity::SecondaryMap;
use iced_x86::{Instruction, Mnemonic, Register};

use super::ir::{Function, Role, Step, Trace, TraceId};
use super::selection::Version;
use crate::facts::Facts;
use crate::facts::dataflow::revisit;

#[derive(Clone, Copy, Default, PartialEq)]
struct Demand {
    /// What the profile says is public.
    public: Slots,
    /// What is computed with, and not only copied.
    computed: Slots,
    /// What goes into a store that nearly always wrote a secret.
    feeds_secret: Slots,
    /// Whether the flags decide a branch that no secret was seen to.
    steers: bool,
}

impl Demand {
    fn with(self, other: Self) -> Self {
        Self {
            public: self.public | other.public,
            computed: self.computed | other.computed,
            feeds_secret: self.feeds_secret | other.feeds_secret,
            steers: self.steers || other.steers,
        }
    }
}

/// What a way into a trace makes of the slots that are unknown there.
#[derive(Clone, Copy, Default)]
pub struct Wanted {
    pub guarded: Slots,
    pub taken_for_secret: Slots,
    /// These are taken for secret if they are on any way in. An accumulator starts public, and its tags
    /// are not worth computing for that.
    pub merged: Slots,
}

pub fn settle(function: &mut Function, facts: &Facts<'_, '_>) -> SecondaryMap<TraceId, Wanted> {
    let (traces, version) = (&function.traces, function.version);
    let mut sources: SecondaryMap<TraceId, Vec<TraceId>> = SecondaryMap::new();
    for (id, trace) in traces {
        trace.successors().for_each(|(_, to)| sources[to].push(id));
    }
    let mut at_start: SecondaryMap<TraceId, Demand> = SecondaryMap::new();
    revisit(traces.keys(), |id, again| {
        let demand = at_start[id].with(walk(&traces[id], &at_start, version, facts, |_, _| {}));
        if std::mem::replace(&mut at_start[id], demand) != demand {
            sources[id].iter().copied().for_each(again);
        }
    });

    // 256-bit instructions amid SSE code are slow, so code that spills vectors wants to know that it needs none.
    let steps = || {
        traces
            .values()
            .flat_map(|trace| &trace.steps)
            .filter(|step| matches!(step.role, Role::Plain))
    };
    let uses_vectors = steps()
        .any(|step| (step.effects.reads | step.effects.changes).overlaps(RegisterSet::VECTORS));
    let is_narrow = !steps().any(|step| {
        is_wide(&step.instruction)
            || matches!(step.instruction.mnemonic(), Mnemonic::Vzeroupper | Mnemonic::Vzeroall)
    });
    let has_residents = traces.values().any(|trace| !trace.resident.is_empty());
    let borrows_vectors = has_residents || uses_vectors && version.is_dense();
    let everywhere =
        if is_narrow && borrows_vectors { Slot::HIGH_HALVES.into() } else { Slots::NONE };

    let mut wanted = SecondaryMap::new();
    for (id, trace) in &mut function.traces {
        let mut exact = Vec::new();
        walk(trace, &at_start, version, facts, |at, after| {
            let Step { flow, expect, is_special, .. } = &trace.steps[at];
            let loaded = flow.replaced() - flow.cleared - flow.spoiled;
            let is_only_copied =
                matches!(flow.kind, Kind::Copy { .. }) && !after.computed.overlaps(loaded);
            if *expect == Expect::Secret
                && !is_special
                && (is_only_copied || after.public.overlaps(loaded))
            {
                exact.push(at);
            }
        });
        exact.into_iter().for_each(|at| trace.steps[at].expect = Expect::Anything);
        let Demand { public, computed, feeds_secret, .. } = at_start[id];
        let taken_for_secret = match version {
            Version::Wary { is_guessing: true } => computed - public,
            _ => (feeds_secret & computed) - public,
        };
        let guarded = match version {
            Version::Wary { is_guessing: false } => public & Slot::STACK.into(),
            _ => public,
        };
        let merged = if version.is_dense() { Slots::REGISTERS - public } else { taken_for_secret };
        wanted[id] = Wanted { guarded: guarded | everywhere, taken_for_secret, merged };
    }
    wanted
}

/// Shows `visit` each step's position and the demand after it, and returns that before the first.
fn walk(
    trace: &Trace,
    at_start: &SecondaryMap<TraceId, Demand>,
    version: Version,
    facts: &Facts<'_, '_>,
    mut visit: impl FnMut(usize, Demand),
) -> Demand {
    let mut ways: Vec<_> = trace.successors().collect();
    let mut demand = Demand::default();
    for (at, step) in trace.steps.iter().enumerate().rev() {
        while let Some((_, to)) = ways.pop_if(|(from, _)| *from == at) {
            demand = demand.with(at_start[to]);
        }
        visit(at, demand);
        demand = before(step, demand, version, facts);
    }
    demand
}

fn before(step: &Step, after: Demand, version: Version, facts: &Facts<'_, '_>) -> Demand {
    let (flow, instruction) = (&step.flow, &step.instruction);
    let dependence = facts
        .profile
        .dependences
        .get(&facts.program.address(step.index))
        .filter(|_| version != Version::Public);
    let stores_to_stack = step.effects.stores
        && (instruction.is_stack_instruction() || instruction.memory_base() == Register::RSP);
    let stack = if stores_to_stack { Slot::STACK.into() } else { Slots::NONE };
    match step.role {
        Role::Plain => {}
        Role::Jump(_) => {
            let is_public = instruction.is_jcc_short_or_near()
                && dependence.is_none()
                && version != Version::Public;
            return Demand { steers: after.steers || is_public, ..after };
        }
        Role::Barrier => return Demand { public: stack, ..Demand::default() },
        Role::Replaced(_) => {
            return Demand { public: after.public & Slot::STACK.into(), ..Demand::default() };
        }
    }

    let inputs = flow.inputs() - Slot::OPERAND - Slot::X87;
    let outputs: Slots = flow.outputs.iter().map(|output| output.lanes.slot).collect();
    let sets_flags = step.effects.changes.overlaps(RegisterSet::FLAGS);
    let mut public = after.public - flow.replaced();
    if flow.may_misalign_stack {
        public = public - Slot::STACK;
    }
    let stored = flow
        .stored
        .filter(|slot| *slot != Slot::OPERAND)
        .map(|slot| slot.covering(instruction.memory_size().size()));
    let stores_no_secret = facts.site(step.index).is_some_and(|site| site.secret_stores == 0);
    let wants_inputs = match version {
        Version::Public => step.effects.stores || outputs.overlaps(Slots::live(step.tags_needed)),
        Version::Wary { is_guessing: true } if is_of_big_numbers(instruction) => false,
        Version::Wary { .. } => after.public.overlaps(outputs) || after.steers && sets_flags,
        Version::Secret { .. } => {
            step.effects.stores && stores_no_secret
                || after.public.overlaps(outputs)
                || after.steers && sets_flags
        }
    };
    if wants_inputs {
        public |= stored.unwrap_or(inputs);
    }
    if step.touches_memory() && dependence.is_none_or(|it| it.access.is_none()) {
        let addressing =
            [instruction.memory_base(), instruction.memory_index()].into_iter().flat_map(Lanes::of);
        public |= addressing.map(|lanes| lanes.slot).collect::<Slots>() | flow.address;
    }
    let is_computed = flow.kind == Kind::Computation || after.computed.overlaps(outputs);
    let stores_secrets = version != Version::Public
        && !instruction.is_stack_instruction()
        && facts.site(step.index).is_some_and(|it| 20 * it.secret_stores > 19 * it.executions);
    let mut feeds_secret = after.feeds_secret - flow.replaced();
    if stores_secrets || after.feeds_secret.overlaps(outputs) {
        feeds_secret |= inputs;
    }
    Demand {
        public: public | stack,
        feeds_secret,
        computed: (after.computed - flow.replaced())
            | if is_computed { inputs } else { Slots::NONE },
        steers: after.steers && !sets_flags,
    }
}

/// A branch on its result is more likely to be a secret one than its operands are to be public.
fn is_of_big_numbers(instruction: &Instruction) -> bool {
    use Mnemonic as M;
    matches!(instruction.mnemonic(), M::Mul | M::Mulx | M::Adc | M::Sbb | M::Adcx | M::Adox)
}
