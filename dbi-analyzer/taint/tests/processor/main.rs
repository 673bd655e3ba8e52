//! Tests the rules against the processor.
//!
//! Each instruction runs from a random state, and again with one input flipped. Every output that
//! changes must be one that the rule taints when that input is secret. For the instructions in `exact`,
//! the rule must taint nothing else. `compiled` then tests compiled rules against these.

mod branches;
mod compiled;
mod exact;
mod forms;
mod model;
mod native;
mod trial;

use std::collections::BTreeSet;

use cfx_taint::Rule;
use fastrand::Rng;
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, RflagsBits};

use self::model::Taint;
use self::native::{Processor, State};
use self::trial::{Spot, Trial, Values, count_register, differences};

#[test]
fn every_output_that_an_input_changes_is_tainted_and_moves_taint_no_more() {
    let mut rng = Rng::with_seed(1);
    let mut processor = Processor::new();
    let mut factory = InstructionInfoFactory::new();
    let (mut opcodes, mut exact_opcodes, mut faults) =
        (BTreeSet::new(), BTreeSet::new(), Vec::new());
    for bytes in forms::all(&mut rng) {
        let (instruction, rule) = (forms::decode(&bytes), Rule::new(&bytes));
        processor.load(&bytes);
        for values in [Values::Distinct, Values::Alike] {
            let trial = Trial::new(&instruction, factory.info(&instruction), values, &mut rng);
            let Some(result) = processor.run(&trial.state) else { continue };
            let is_exact =
                values == Values::Distinct && exact::is_exact(&instruction, &trial.state);
            opcodes.insert(instruction.code());
            exact_opcodes.extend(is_exact.then_some(instruction.code()));
            let case = Case { instruction, rule: &rule, trial, result, is_exact };
            if let Err(fault) = case.check(&mut processor) {
                faults.push(format!("{:?} {bytes:02x?}: {fault}", instruction.code()));
            }
        }
    }
    println!("{} opcodes ran, {} of them checked exactly", opcodes.len(), exact_opcodes.len());
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
    assert!(opcodes.len() > 1500 && exact_opcodes.len() > 450);
}

struct Case<'a> {
    instruction: Instruction,
    rule: &'a Rule,
    trial: Trial,
    /// With nothing flipped.
    result: State,
    is_exact: bool,
}

impl Case<'_> {
    fn check(&self, processor: &mut Processor) -> Result<(), String> {
        let (before, after) = (&self.trial.state.registers.general, &self.result.registers.general);
        let is_unannounced = |&number: &usize| {
            before[number] != after[number] && self.rule.changed_registers >> number & 1 == 0
        };
        if let Some(number) = (0..16).find(is_unannounced) {
            return Err(format!("register {number} changes unannounced"));
        }
        for &input in &self.trial.inputs {
            self.flip(&[input], self.is_exact && self.is_data(input), processor)?;
        }
        self.flip(&self.trial.bystanders(), false, processor)
    }

    fn flip(
        &self,
        inputs: &[Spot],
        exactly: bool,
        processor: &mut Processor,
    ) -> Result<(), String> {
        let Some(result) = processor.run(&self.trial.flipped(inputs)) else { return Ok(()) };
        let changed = differences(&self.result, &result, self.undefined_flags());
        let taint = Taint::after(self.rule, &self.trial.state, inputs);
        let input = inputs[0];
        if let Some(missed) = changed.iter().find(|&&output| !taint.has(output)) {
            return Err(format!("{input:?} and {} more change {missed:?}", inputs.len() - 1));
        }
        let flags = [&self.result, &result].map(|it| it.registers.flags);
        if let Some(opcode) = branches::missed(flags, self.undefined_flags(), &taint, &result) {
            return Err(format!("{input:?} steers the branch {opcode:#x}"));
        }
        let is_byte = |spot: &&Spot| !matches!(spot, Spot::Status | Spot::Overflow | Spot::X87);
        if exactly && taint.data_bytes() != changed.iter().filter(is_byte).count() {
            return Err(format!("{input:?} taints {} bytes, not {changed:?}", taint.data_bytes()));
        }
        Ok(())
    }

    /// A secret pointer or count taints the whole result.
    fn is_data(&self, input: Spot) -> bool {
        let count = count_register(&self.instruction).map(|it| it.full_register().number());
        !self.trial.is_pointer(input) && count.is_none_or(|it| input != Spot::General(it, 0))
    }

    /// A program may not rely on them, and some processors leave them as they were.
    fn undefined_flags(&self) -> u64 {
        use RflagsBits as Bits;
        // Any count above 1 leaves OF undefined, also one that rotates through the carry in a full circle.
        let is_full_circle = matches!(self.instruction.mnemonic(), Mnemonic::Rcl | Mnemonic::Rcr)
            && self.instruction.try_immediate(1).is_ok_and(|count| count % 32 > 1);
        let undefined =
            self.instruction.rflags_undefined() | if is_full_circle { Bits::OF } else { 0 };
        [(Bits::CF, 0), (Bits::PF, 2), (Bits::AF, 4), (Bits::ZF, 6), (Bits::SF, 7), (Bits::OF, 11)]
            .into_iter()
            .filter(|(flag, _)| undefined & flag != 0)
            .map(|(_, position)| 1 << position)
            .sum()
    }
}
