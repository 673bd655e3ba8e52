//! Checks that every branch that an input turns is found.

use std::sync::LazyLock;

use cfx_taint::Rule;

use crate::model::Taint;
use crate::native::State;

const CF: u64 = 1;
const PF: u64 = 1 << 2;
const ZF: u64 = 1 << 6;
const SF: u64 = 1 << 7;
const OF: u64 = 1 << 11;

/// What the short jumps from `jo` to `jle` read. Each is followed by its opposite.
const READ_FLAGS: [u64; 8] = [OF, CF, ZF, CF | ZF, SF, PF, SF | OF, SF | OF | ZF];

static RULES: LazyLock<[Rule; 8]> =
    LazyLock::new(|| std::array::from_fn(|test| Rule::new(&[opcode(test), 0])));

fn opcode(test: usize) -> u8 {
    0x70 + 2 * test as u8
}

fn holds(read: u64, flags: u64) -> bool {
    let set = flags & read;
    set & !(SF | OF) != 0 || (set & (SF | OF)).count_ones() == 1
}

/// The opcode of a jump that goes different ways for the two values of the flags, and is not found.
pub fn missed(flags: [u64; 2], undefined: u64, taint: &Taint, state: &State) -> Option<u8> {
    let is_missed = |&(test, read): &(usize, u64)| {
        read & undefined == 0
            && holds(read, flags[0]) != holds(read, flags[1])
            && !taint.steers(&RULES[test], state)
    };
    READ_FLAGS.into_iter().enumerate().find(is_missed).map(|(test, _)| opcode(test))
}
