//! The operands that decide where an instruction goes, or how long it takes.

use alloc::vec::Vec;

use iced_x86::ConditionCode;

use super::Sighting;
use crate::machine::Machine;
use crate::registers::{Cell, Place, Registers, ones};
use crate::rule::Rule;

#[derive(Debug)]
pub struct Watch {
    /// In registers. A memory operand always counts.
    pub places: Vec<Place>,
    pub steered: Steered,
}

#[derive(Debug)]
pub enum Steered {
    /// Distances are from the instruction's start.
    Branch {
        condition: Condition,
        target: u64,
        next: u64,
        is_guard: bool,
    },
    /// The target is in the first place, or else in memory.
    Jump,
    Latency,
}

#[derive(Debug)]
pub struct Condition {
    pub flags: ConditionCode,
    pub counter: Option<Counter>,
}

/// `rcx` or `ecx`, by its length in bytes.
#[derive(Clone, Copy, Debug)]
pub enum Counter {
    /// `jrcxz`.
    IsZero(u8),
    /// `loop`, which counts down first.
    IsNotOne(u8),
}

/// Whether `condition` holds under these values of `rflags`.
pub fn holds(condition: ConditionCode, flags: u64) -> bool {
    use ConditionCode as C;
    let [carry, parity, zero, sign, overflow] = [0, 2, 6, 7, 11].map(|at| flags >> at & 1 != 0);
    let (test, wanted) = match condition {
        C::None => (true, true),
        C::o | C::no => (overflow, condition == C::o),
        C::b | C::ae => (carry, condition == C::b),
        C::e | C::ne => (zero, condition == C::e),
        C::be | C::a => (carry || zero, condition == C::be),
        C::s | C::ns => (sign, condition == C::s),
        C::p | C::np => (parity, condition == C::p),
        C::l | C::ge => (sign != overflow, condition == C::l),
        C::le | C::g => (zero || sign != overflow, condition == C::le),
    };
    test == wanted
}

impl Condition {
    fn holds(&self, machine: &impl Machine) -> bool {
        let count = |len| machine.general(Cell::RCX.index()) & ones(8 * u32::from(len));
        holds(self.flags, machine.flags())
            && self.counter.is_none_or(|counter| match counter {
                Counter::IsZero(len) => count(len) == 0,
                Counter::IsNotOne(len) => count(len) != 1,
            })
    }
}

impl Watch {
    pub fn cells(&self) -> u64 {
        self.places.iter().fold(0, |set, place| set | place.cell.bit())
    }

    /// The general registers whose values a report asks for.
    pub fn needed_registers(&self) -> u64 {
        if matches!(self.steered, Steered::Latency) { 0 } else { self.cells() & 0xffff }
    }
}

impl Rule {
    pub fn is_conditional_branch(&self) -> bool {
        self.condition().is_some()
    }

    /// For a conditional branch.
    pub fn is_taken(&self, machine: &impl Machine) -> bool {
        self.condition().is_some_and(|condition| condition.holds(machine))
    }

    fn condition(&self) -> Option<&Condition> {
        match &self.watch.as_ref()?.steered {
            Steered::Branch { condition, .. } => Some(condition),
            _ => None,
        }
    }

    /// Tells the machine if a secret decides the branch or the latency. `loaded` is the taint of the
    /// memory operand.
    #[inline(never)]
    pub(crate) fn report_operands(
        &self,
        loaded: u64,
        registers: &Registers,
        machine: &mut impl Machine,
    ) {
        let Some(watch) = &self.watch else { return };
        let is_secret = |&place: &Place| {
            registers.read(place) != 0 || registers.offset_pointers & place.cell.bit() != 0
        };
        if loaded == 0 && !watch.places.iter().any(is_secret) {
            return;
        }
        let sighting = match &watch.steered {
            Steered::Branch { condition, target, next, is_guard } => {
                let [target, next] =
                    [target, next].map(|it| it.wrapping_add(machine.instruction_address()));
                match condition.holds(machine) {
                    false if *is_guard => Sighting::UntakenGuard,
                    is_taken => Sighting::Branch { is_taken, target, next },
                }
            }
            Steered::Jump => {
                let mut bytes = [0; 8];
                if let Some(place) = watch.places.first() {
                    bytes = machine.general(place.cell.index()).to_le_bytes();
                } else if !self.load.is_some_and(|at| machine.read(at.resolve(machine), &mut bytes))
                {
                    // The instruction will fault.
                    return;
                }
                Sighting::Jump { target: u64::from_le_bytes(bytes) }
            }
            Steered::Latency => Sighting::SlowOperands { repetitions: 0 },
        };
        machine.sight(sighting);
    }
}
