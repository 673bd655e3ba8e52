//! Finds, backward, the registers that are worth a guard where a trace is entered, and the loads whose tags
//! are worth keeping exactly. These are guesses from the profile: a wrong one costs only time.

use cfx_emit::Expect;
use cfx_emit::tags::rules::Kind;
use cfx_emit::tags::{Lanes, Slot, Slots};
use cfx_x86::effects::is_wide;
use cfx_x86::flow::falls_through;
use cfx_x86::registers::{Gpr, RegisterSet};
use cranelift_entity::SecondaryMap;
use iced_x86::{FlowControl, Instruction, Mnemonic, Register};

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
    /// What would spread a tag that it should not have: to a public store, or to other code that reads it.
    exact: Slots,
    /// What is copied to a store that nearly always wrote a secret. The next copy may be of other data.
    copied: Slots,
    /// Whether the flags decide a branch that no secret was seen to.
    steers: bool,
}

impl Demand {
    fn with(self, other: Self) -> Self {
        Self {
            public: self.public | other.public,
            computed: self.computed | other.computed,
            feeds_secret: self.feeds_secret | other.feeds_secret,
            exact: self.exact | other.exact,
            copied: self.copied | other.copied,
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

struct Subject<'a, 'file> {
    facts: &'a Facts<'a, 'file>,
    version: Version,
    is_arithmetic: bool,
    saves_secrets: bool,
    /// What compiled code may read after a return.
    read_outside: Slots,
    is_likely: SecondaryMap<TraceId, bool>,
}

impl<'a, 'file> Subject<'a, 'file> {
    fn of(function: &Function, facts: &'a Facts<'a, 'file>) -> Self {
        let steps = function.traces.values().flat_map(|trace| &trace.steps);
        let changed = steps.fold(RegisterSet::NONE, |set, step| set | step.effects.changes);
        // A compiler that knows the function keeps values in the registers that this leaves alone.
        let kept = RegisterSet::CALLEE_SAVED | (RegisterSet::ALL - changed - RegisterSet::FLAGS);
        let read_outside = (kept | RegisterSet::gpr(Gpr::RAX)).into();
        Self {
            facts,
            version: function.version,
            is_arithmetic: function.is_arithmetic,
            saves_secrets: function.saves_secrets,
            read_outside,
            is_likely: function.traces.iter().map(|(id, trace)| (id, trace.is_likely)).collect(),
        }
    }

    /// For where control leaves the function, or other code runs.
    fn exact_at(&self, step: &Step) -> Slots {
        match step.instruction.flow_control() {
            FlowControl::Return => self.read_outside,
            _ => Slots::REGISTERS - Slot::FLAGS,
        }
    }
}

pub fn settle(function: &mut Function, facts: &Facts<'_, '_>) -> SecondaryMap<TraceId, Wanted> {
    let (traces, version) = (&function.traces, function.version);
    let subject = Subject::of(function, facts);
    let mut sources: SecondaryMap<TraceId, Vec<TraceId>> = SecondaryMap::new();
    for (id, trace) in traces {
        trace.successors().for_each(|(_, to)| sources[to].push(id));
    }
    let mut at_start: SecondaryMap<TraceId, Demand> = SecondaryMap::new();
    revisit(traces.keys(), |id, again| {
        let demand = at_start[id].with(walk(&traces[id], &at_start, &subject, |_, _| {}));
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
        let mut expectations = Vec::new();
        walk(trace, &at_start, &subject, |at, after| {
            let step @ Step { flow, expect, is_special, .. } = &trace.steps[at];
            let loaded = flow.replaced() - flow.cleared - flow.spoiled;
            let is_only_copied = flow.is_copy() && !after.computed.overlaps(loaded);
            if !flow.loads || *is_special || !matches!(step.role, Role::Plain) {
                return;
            }
            if version.is_dense() && *expect != Expect::Unmasked && is_free(step, after, &subject) {
                expectations.push((at, Expect::Secret));
            } else if *expect == Expect::Secret && (is_only_copied || after.public.overlaps(loaded))
            {
                expectations.push((at, Expect::Anything));
            }
        });
        expectations.into_iter().for_each(|(at, expect)| trace.steps[at].expect = expect);
        let Demand { public, computed, feeds_secret, exact, copied, .. } = at_start[id];
        // Nothing is gained by knowing that these are public.
        let free = if version.is_dense() { Slots::REGISTERS - exact - copied } else { Slots::NONE };
        let public = public - free;
        let taken_for_secret = match version {
            Version::Wary { is_guessing: true } => computed - public,
            Version::Secret { is_dense: false } => Slots::NONE,
            _ => (feeds_secret & computed) - public,
        };
        let taken_for_secret = taken_for_secret | (free & computed);
        let guarded = match version {
            Version::Wary { is_guessing: false } => public & Slot::STACK.into(),
            Version::Clean => public | Slots::GENERAL,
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
    subject: &Subject<'_, '_>,
    mut visit: impl FnMut(usize, Demand),
) -> Demand {
    let mut ways: Vec<_> = trace.successors().collect();
    let mut demand = Demand::default();
    if trace.next.is_none() && falls_through(&trace.last().instruction) {
        demand.exact = Slots::REGISTERS;
    }
    for (at, step) in trace.steps.iter().enumerate().rev() {
        while let Some((_, to)) = ways.pop_if(|(from, _)| *from == at) {
            // A trace that is not expected to run can guard for itself.
            let is_worth_guards = subject.is_likely[to] || !trace.is_likely;
            let public = if is_worth_guards { at_start[to].public } else { Slots::NONE };
            demand = demand.with(Demand { public, ..at_start[to] });
        }
        visit(at, demand);
        let [exact, copied] = exact_before(step, demand, subject);
        demand = Demand { exact, copied, ..before(step, demand, subject) };
    }
    demand
}

/// Whether a tag too many on its results would do no harm.
fn is_free(step: &Step, after: Demand, subject: &Subject<'_, '_>) -> bool {
    let [exact, copied] = with_store(step, after, subject);
    let outputs: Slots = step.flow.outputs.iter().map(|output| output.lanes.slot).collect();
    let outputs = outputs | step.flow.stored.map_or(Slots::NONE, Slots::from);
    !(exact.overlaps(outputs) || step.flow.is_copy() && copied.overlaps(outputs))
}

/// [`Demand::exact`] and [`Demand::copied`], with what the step itself stores.
fn with_store(step: &Step, after: Demand, subject: &Subject<'_, '_>) -> [Slots; 2] {
    let (instruction, site) = (&step.instruction, subject.facts.site(step.index));
    let stored =
        step.flow.stored.map_or(Slots::NONE, |it| it.covering(instruction.memory_size().size()));
    let is_secret = !instruction.is_stack_instruction()
        && match subject.version {
            Version::Wary { is_guessing: true } => false,
            _ => site.is_some_and(|it| 2 * it.secret_stores > it.executions),
        };
    let is_spill = subject.is_arithmetic && instruction.memory_base() == Register::RSP;
    match (is_secret, is_spill) {
        (false, _) => [after.exact | stored, after.copied],
        (true, false) => [after.exact, after.copied | stored],
        (true, true) => [after.exact, after.copied],
    }
}

/// The same before the step.
fn exact_before(step: &Step, after: Demand, subject: &Subject<'_, '_>) -> [Slots; 2] {
    match step.role {
        Role::Plain => {}
        Role::Jump(Some(_)) => return [after.exact, after.copied],
        _ => return [after.exact | subject.exact_at(step), after.copied],
    }
    let (flow, [exact, copied]) = (&step.flow, with_store(step, after, subject));
    let gone = flow.replaced() | Slot::OPERAND;
    let (mut exact_before, mut copied_before) = (exact - gone, copied - gone);
    if !is_free(step, after, subject) {
        let outputs: Slots = flow.outputs.iter().map(|output| output.lanes.slot).collect();
        let is_secret = step.expect == Expect::Secret && flow.kind == Kind::Computation;
        let is_secret =
            is_secret || step.expect == Expect::Secret && after.computed.overlaps(outputs);
        match exact.overlaps(outputs | Slot::OPERAND) {
            _ if is_secret => {}
            true => exact_before |= (flow.inputs() | flow.address) - Slot::OPERAND,
            false => {
                copied_before |= flow.inputs() - Slot::OPERAND;
                exact_before |= flow.address;
            }
        }
    }
    [exact_before, copied_before]
}

fn before(step: &Step, after: Demand, subject: &Subject<'_, '_>) -> Demand {
    let Subject { facts, version, saves_secrets, .. } = *subject;
    let (flow, instruction) = (&step.flow, &step.instruction);
    let dependence = facts
        .profile
        .dependences
        .get(&facts.program.address(step.index))
        .filter(|_| !version.is_public());
    let stores_to_stack = step.effects.stores
        && (instruction.is_stack_instruction() || instruction.memory_base() == Register::RSP);
    let stack = if stores_to_stack { Slot::STACK.into() } else { Slots::NONE };
    match step.role {
        Role::Plain => {}
        Role::Jump(_) => {
            let is_public =
                instruction.is_jcc_short_or_near() && dependence.is_none() && !version.is_public();
            return Demand { steers: after.steers || is_public, ..after };
        }
        Role::Barrier => return Demand { public: stack, ..Demand::default() },
        Role::Replaced(_) => {
            return Demand { public: after.public & Slot::STACK.into(), ..Demand::default() };
        }
    }

    let inputs = flow.inputs() - Slot::OPERAND - Slots::ALWAYS_LIVE;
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
        _ if saves_secrets && step.saves_register() => false,
        Version::Clean | Version::Public => {
            step.effects.stores || outputs.overlaps(Slots::live(step.tags_needed))
        }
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
    let stores_secrets = !version.is_public()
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
        ..after
    }
}

/// A branch on its result is more likely to be a secret one than its operands are to be public.
pub fn is_of_big_numbers(instruction: &Instruction) -> bool {
    use Mnemonic as M;
    matches!(instruction.mnemonic(), M::Mul | M::Mulx | M::Adc | M::Sbb | M::Adcx | M::Adox)
}
