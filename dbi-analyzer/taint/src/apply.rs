//! Applies a rule.

use crate::address::Address;
use crate::machine::{Machine, Store};
use crate::pointers::{Operand, Outcome};
use crate::registers::{Cell, Registers, all_if, ones};
use crate::rule::{Action, Rule};
use crate::steps::Steps;
use crate::xsave;

impl Rule {
    /// Updates the taint of `registers` and of the machine's memory for one execution.
    #[inline(always)]
    pub fn apply(&self, registers: &mut Registers, machine: &mut impl Machine) {
        if registers.any_steers(self.address_registers) {
            self.report_address(registers, machine);
        }
        match &self.action {
            Action::Steps(steps) => self.run(steps, registers, machine),
            _ => self.apply_rare(registers, machine),
        }
    }

    /// Whether the instruction can make a secret in a process that has none.
    pub fn is_source(&self) -> bool {
        matches!(self.action, Action::Random(_) | Action::Classify { secret: true })
    }

    /// Whether the rule reports at most one [`Store`].
    #[inline]
    pub fn stores_at_once(&self) -> bool {
        matches!(self.action, Action::Steps(_) | Action::Shift(_))
            && self.store.is_none_or(|to| to.len <= 64)
    }

    #[inline(never)]
    fn apply_rare(&self, registers: &mut Registers, machine: &mut impl Machine) {
        match (&self.action, self.store.as_ref().or(self.load.as_ref())) {
            (Action::Shift(shift), _) => {
                let count = machine.general(shift.count.cell.index()) & shift.count_mask;
                let whole_bytes = count.is_multiple_of(8) && registers.read(shift.count) == 0;
                let exact = shift.by_bytes.get(count as usize / 8).filter(|_| whole_bytes);
                return self.run(exact.unwrap_or(&shift.otherwise), registers, machine);
            }
            (Action::String(operation), _) => return operation.apply(registers, machine),
            (Action::Merge(merge), _) => return merge.apply(registers, machine),
            (Action::MaskedMove(masked), Some(at)) => masked.apply(at, registers, machine),
            (Action::Gather(gather), Some(at)) => gather.apply(at, registers, machine),
            (&Action::SaveState { extended }, Some(at)) => {
                xsave::save(&state_area(at, extended, registers, machine), registers, machine);
            }
            (&Action::RestoreState { extended }, Some(at)) => {
                xsave::restore(&state_area(at, extended, registers, machine), registers, machine);
            }
            (Action::Random(steps), _) => {
                registers.set(Cell::LOADED, all_if(machine.draw_randomness()));
                steps.run(registers);
            }
            (&Action::Classify { secret }, _) => {
                let [address, len] = [Cell::RDI, Cell::RSI].map(|it| machine.general(it.index()));
                machine.classify(address, len, secret);
            }
            _ => {}
        }
        registers.forget_origins(self.changed_registers);
    }

    #[inline(always)]
    fn run(&self, steps: &Steps, registers: &mut Registers, machine: &mut impl Machine) {
        let loaded = self.load.as_ref().map_or(0, |from| load(from, registers, machine));
        if let Some(watch) = &self.watch
            && (loaded != 0 || registers.any_steers(watch.cells()))
        {
            self.report_operands(loaded, registers, machine);
        }
        if registers.any(self.size_registers)
            && let Some(check) = self.size_check
        {
            check.apply(registers, machine);
        }
        let outcome = match &self.pointer {
            Some(rule) if loaded != 0 || registers.any_steers(rule.inputs) => {
                rule.outcome(self.load.as_ref(), loaded, registers, machine)
            }
            _ => Outcome::AsComputed,
        };
        let bits = (self.bits.as_ref().filter(|rule| rule.applies(registers)))
            .and_then(|rule| Some((rule.output, rule.secret_bits(registers, machine)?)));
        let compared = (self.comparison.as_ref().filter(|it| it.applies(loaded, registers)))
            .map(|it| (it, it.secret_conditions(self.load.as_ref(), loaded, registers, machine)));
        registers.forget_origins(self.changed_registers);
        let mut stored = 0;
        if loaded != 0 || registers.any(steps.cells) {
            registers.set(Cell::LOADED, loaded);
            steps.run(registers);
            stored = registers.get(Cell::STORED);
        }
        if let Some((comparison, secret_conditions)) = compared {
            comparison.conclude(secret_conditions, registers);
        }
        if let Some((output, bits)) = bits {
            registers.set_secret_bits(output, bits);
        }
        if outcome != Outcome::AsComputed {
            self.correct(outcome, registers, &mut stored);
        }
        if let Some(to) = &self.store {
            store(to, stored, machine);
        }
    }

    fn correct(&self, outcome: Outcome, registers: &mut Registers, stored: &mut u64) {
        match (self.pointer.map(|rule| rule.output), outcome) {
            (Some(Operand::Register(cell)), Outcome::OffsetPointer) => {
                registers.set(cell, 0);
                registers.offset_pointers |= cell.bit();
            }
            (Some(Operand::Register(cell)), Outcome::Distance(len)) => {
                registers.set(cell, ones(len))
            }
            (Some(Operand::Register(cell)), Outcome::Masked) => registers.masked |= cell.bit(),
            (_, Outcome::OffsetPointer) => *stored = 0,
            (_, Outcome::Distance(len)) => *stored = ones(len),
            _ => {}
        }
    }
}

/// An operand of more than 64 bytes, such as an x87 state, is secret as a whole or not at all.
#[inline]
fn load(from: &Address, registers: &Registers, machine: &mut impl Machine) -> u64 {
    let (address, secret_address) = (from.resolve(machine), registers.any_steers(from.registers));
    if from.len <= 64 {
        return machine.load(address, from.len, secret_address);
    }
    let piece = |done: u32| {
        machine.load(address.wrapping_add(done.into()), (from.len - done).min(64), secret_address)
    };
    all_if((0..from.len).step_by(64).map(piece).any(|taint| taint != 0))
}

#[inline]
fn store(to: &Address, taint: u64, machine: &mut impl Machine) {
    let (mut address, mut left) = (to.resolve(machine), to.len);
    while left > 0 {
        let len = left.min(64);
        machine.store(Store { address, len, taint: taint & ones(len) });
        (address, left) = (address.wrapping_add(64), left - len);
    }
}

fn state_area(
    at: &Address,
    extended: bool,
    registers: &Registers,
    machine: &impl Machine,
) -> xsave::Area {
    xsave::Area {
        address: at.resolve(machine),
        requested: extended.then(|| machine.general(Cell::RAX.index())),
        secret_address: registers.any_steers(at.registers),
    }
}
