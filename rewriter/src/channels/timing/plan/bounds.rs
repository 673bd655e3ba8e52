//! How many iterations a loop with a secret test is padded to.

use iced_x86::{Instruction, Mnemonic, OpKind};

use crate::facts::Facts;
use crate::program::Index;
use cfx_x86::registers::{Gpr, RegisterSet};

/// A loop that also counts to a public end is left to reach that, within reason. The profile says little
/// about it: a comparison of random numbers stops at once.
const WITH_PUBLIC_END: u32 = 256;

/// What drift at a loop's test multiplies its bound by.
const AFTER_DRIFT: u32 = 4;

const LARGEST: u64 = 1 << 20;

/// How far before a branch its flags are looked for.
const LOOK_BACK: usize = 8;

/// Rounds up to 1, 2, 3, 4, 6, 8, 12 and so on, since a profile seldom sees the longest run.
pub fn of(profiled: u64, has_public_end: bool, has_drifted: bool) -> u32 {
    let profiled = profiled.clamp(1, LARGEST) as u32;
    let rounded = profiled.next_multiple_of(1 << profiled.ilog2().saturating_sub(1));
    let least = if has_public_end { WITH_PUBLIC_END } else { 1 };
    rounded.max(least) * if has_drifted { AFTER_DRIFT } else { 1 }
}

/// Whether the branch `exit` tests something that the loop's `body` steps, and not, say, a call's result.
pub fn tests_counter(facts: &Facts<'_, '_>, exit: Index, body: &[Index]) -> bool {
    let all = &facts.program.instructions.all;
    let mut setters = exit.earlier().take(LOOK_BACK).map(|index| facts.effects(index));
    let Some(setter) = setters.find(|it| it.changes.overlaps(RegisterSet::FLAGS)) else {
        return false;
    };
    body.iter().filter(|index| steps(&all[**index])).any(|index| {
        let step = facts.effects(*index);
        let counter = (step.reads & RegisterSet::GPRS) - RegisterSet::gpr(Gpr::RSP);
        // Unoptimized code counts in memory, and compares two values.
        if step.stores { setter.loads } else { counter.overlaps(setter.reads) }
    })
}

fn steps(instruction: &Instruction) -> bool {
    match instruction.mnemonic() {
        Mnemonic::Inc | Mnemonic::Dec => true,
        Mnemonic::Add | Mnemonic::Sub => {
            !matches!(instruction.op1_kind(), OpKind::Register | OpKind::Memory)
        }
        Mnemonic::Lea => matches!(instruction.memory_displacement32() as i32, -1 | 1),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_bound_covers_the_profile_and_is_less_than_half_as_much_again() {
        for profiled in 1..5000 {
            let bound = u64::from(super::of(profiled, false, false));
            assert!(profiled <= bound && 2 * bound < 3 * profiled, "{profiled}: {bound}");
        }
        assert_eq!([0, 255, u64::MAX].map(|it| super::of(it, false, false)), [1, 256, 1 << 20]);
    }
}
